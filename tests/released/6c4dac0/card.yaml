version: 1
# No figure here was checked on a card. They are those commonly given for the 64 GB 910B3.
name: Ascend 910B
memory_gib: 61
memory_gb_s: 1600
bf16_tflops: 313
int8_tflops: 626
link_gb_s: 196
full_mesh: true
link_latency_us: 30
network_gb_s: 25
layer_us: 100
eager_layer_us: 1500
tile: 128
block_size: 128
