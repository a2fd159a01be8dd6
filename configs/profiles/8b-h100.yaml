# ascend-serving profile --model meta-llama/Llama-3.1-8B --card h100 -tp 1
version: 4
name: 8B on one H100
source: estimated from the model's config and the card's data sheet, not measured
floor_ms: 6.9
base_ms: 2.98
token_us: 21.73
context_ns: 48.91
pair_ns: 1.178
decode_us: 16.52
prefill_floor_ms: 9.6
draft_ms: 1.095
transfer_us: 4.369
host_us: 4.096
kv_kib: 128.0
error: 0.5
kv_tokens: 443866
block_size: 16
