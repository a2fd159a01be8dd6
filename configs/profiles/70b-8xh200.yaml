# ascend-serving profile --model meta-llama/Llama-3.1-70B --card h200 -tp 8
version: 4
name: 70B on eight H200
source: estimated from the model's config and the card's data sheet, not measured
floor_ms: 8.625
base_ms: 5.457
token_us: 47.17
context_ns: 10.67
pair_ns: 0.7363
decode_us: 15.38
prefill_floor_ms: 24.0
draft_ms: 0.6754
transfer_us: 1.365
host_us: 1.28
kv_kib: 40.0
error: 0.5
kv_tokens: 2816297
block_size: 16
tensor_parallel_size: 8
