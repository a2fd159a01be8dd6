version: 1
name: H100 SXM
memory_gib: 79.6
memory_gb_s: 3350
bf16_tflops: 989
int8_tflops: 1979
fp8_tflops: 1979
link_gb_s: 450
host_gb_s: 64  # PCIe 5.0 x16
network_gb_s: 50
