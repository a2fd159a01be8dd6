# ascend-serving profile --model Qwen/Qwen3-30B-A3B --card 910b -tp 2
version: 4
name: 30B-A3B on two Ascend 910B
source: estimated from the model's config and published runs on such cards
floor_ms: 12.81
base_ms: 12.12
token_us: 21.73
context_ns: 39.36
pair_ns: 3.509
decode_us: 26.45
prefill_floor_ms: 202.1
experts_ms: 23.21
shared_token_us: 19.95
draft_ms: 1.495
transfer_us: 2.092
host_us: 3.072
kv_kib: 48.0
tile: 128
error: 0.3
kv_tokens: 523522
block_size: 128
tensor_parallel_size: 2
