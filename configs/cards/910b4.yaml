version: 2
# The peak figures are those of Ascend/msmodeling for its A2 280T with 32 GiB.
name: Ascend 910B4
memory_gib: 29.5
memory_gb_s: 880
bf16_tflops: 245.8
int8_tflops: 560
link_gb_s: 196
full_mesh: true
tile: 128
block_size: 128
# No run on this card is behind these. They are the 910B3's.
memory_efficiency: 0.71
compute_efficiency: 0.73
attention_efficiency: 0.38
link_efficiency: 0.94
link_latency_us: 17
layer_us: 101
eager_layer_us: 3040
eager_experts_us: 1170
piecewise_layer_us: 902
request_us: 25
