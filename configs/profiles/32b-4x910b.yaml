# ascend-serving profile --model Qwen/Qwen3-32B --card 910b -tp 4
version: 4
name: 32B on four Ascend 910B
source: estimated from the model's config and published runs on such cards
floor_ms: 21.94
base_ms: 12.98
token_us: 105.8
context_ns: 52.48
pair_ns: 4.679
decode_us: 26.81
prefill_floor_ms: 194.6
draft_ms: 1.149
transfer_us: 2.789
host_us: 4.096
kv_kib: 64.0
tile: 128
error: 0.3
kv_tokens: 608571
block_size: 128
tensor_parallel_size: 4
