# ascend-serving profile --model Qwen/Qwen3-8B --card 910b -tp 1
version: 4
name: 8B on one Ascend 910B
source: estimated from the model's config and published runs on such cards
floor_ms: 16.26
base_ms: 7.772
token_us: 68.31
context_ns: 118.1
pair_ns: 5.263
decode_us: 30.78
prefill_floor_ms: 109.4
draft_ms: 1.92
transfer_us: 6.275
host_us: 9.216
kv_kib: 144.0
tile: 128
error: 0.3
kv_tokens: 270475
block_size: 128
