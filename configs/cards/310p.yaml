version: 2
# One chip of an Atlas 300I Duo, by press figures. It computes in fp16, at half its int8 rate.
name: Ascend 310P
memory_gib: 43
memory_gb_s: 204
bf16_tflops: 70
int8_tflops: 140
link_gb_s: 16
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
