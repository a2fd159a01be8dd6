version: 2
# The peak figures are those of Ascend/msmodeling for its A5, an Atlas 350.
name: Ascend 950
memory_gib: 107
memory_gb_s: 1539
bf16_tflops: 378
int8_tflops: 756
fp8_tflops: 756
link_gb_s: 159
full_mesh: true
cards_per_node: 4
tile: 128
block_size: 128
# No run on this card is behind these. They are the A3's.
memory_efficiency: 0.65
compute_efficiency: 0.6
attention_efficiency: 0.39
link_efficiency: 0.88
link_latency_us: 18
layer_us: 112
eager_layer_us: 2980
eager_experts_us: 1170
piecewise_layer_us: 836
request_us: 25
