# ascend-serving profile --model meta-llama/Llama-3.1-8B --card a100 -tp 1
version: 4
name: 8B on one A100
source: estimated from the model's config and the card's data sheet, not measured
floor_ms: 10.5
base_ms: 4.06
token_us: 66.48
context_ns: 80.35
pair_ns: 3.734
decode_us: 19.81
prefill_floor_ms: 9.6
draft_ms: 1.452
transfer_us: 8.738
host_us: 8.192
kv_kib: 128.0
error: 0.5
kv_tokens: 446816
block_size: 16
