version: 2
# The peak figures are those of Ascend/msmodeling for its A3 752T. This is one die; a card has two.
name: Ascend A3
memory_gib: 61
memory_gb_s: 1759
bf16_tflops: 353.9
int8_tflops: 752
link_gb_s: 196
cards_per_node: 16
tile: 128
block_size: 128
# Fitted to published runs by benchmarks/calibration.py.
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
error: 0.2
