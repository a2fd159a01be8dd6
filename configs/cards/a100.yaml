version: 1
name: A100 80 GB SXM
memory_gib: 80
memory_gb_s: 2039
bf16_tflops: 312
int8_tflops: 624
link_gb_s: 300
network_gb_s: 25
