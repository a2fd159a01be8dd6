version: 2
# The same as 910b3.
name: Ascend 910B
memory_gib: 61
memory_gb_s: 1759
bf16_tflops: 294.9
int8_tflops: 626
link_gb_s: 196
full_mesh: true
tile: 128
block_size: 128
# Fitted to published runs by benchmarks/calibration.py.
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
error: 0.3
