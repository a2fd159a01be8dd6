# ascend-serving profile --model Qwen/Qwen3-32B --card 910b -tp 8
version: 4
name: 32B on eight Ascend 910B
source: estimated from the model's config and published runs on such cards
floor_ms: 15.54
base_ms: 11.06
token_us: 57.08
context_ns: 26.24
pair_ns: 2.339
decode_us: 25.9
prefill_floor_ms: 194.6
draft_ms: 0.8961
transfer_us: 1.394
host_us: 2.048
kv_kib: 32.0
tile: 128
error: 0.3
kv_tokens: 1467093
block_size: 128
tensor_parallel_size: 8
