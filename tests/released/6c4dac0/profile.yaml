version: 3
name: experts on two ranks
source: estimated from the model's config and the card's data sheet, not measured
floor_ms: 14.9
base_ms: 13.56
token_us: 10.84
context_ns: 76.8
pair_ns: 5.583
decode_us: 17.84
prefill_ms: 0
prefill_floor_ms: 72.0
experts_ms: 22.65
expert_share: 0.0625
shared_token_us: 52.82
token_steps_ms: {}
draft_ms: 1.758
transfer_us: 6.554
tile: 128
noise: 0.03
stall_share: 0
stall_ms: 0
kv_tokens: 246086
block_size: 128
overlapped: true
tensor_parallel_size: 1
data_parallel_size: 2
enable_expert_parallel: true
