version: 3
name: 8B on one A100
source: rough estimates from data sheets and published figures, not measured
floor_ms: 12
base_ms: 5
token_us: 58
context_ns: 82
pair_ns: 3.0
draft_ms: 1.5
transfer_us: 8.7
tile: 1
kv_tokens: 467000
block_size: 16
