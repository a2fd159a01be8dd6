version: 1
name: RTX PRO 6000
memory_gib: 95.6
memory_gb_s: 1792
bf16_tflops: 468
int8_tflops: 936
fp8_tflops: 936
link_gb_s: 32  # PCIe 5.0 x16 has 64, and traffic through the host crosses it twice.
host_gb_s: 64  # PCIe 5.0 x16
link_latency_us: 20
network_gb_s: 25
