version: 3
name: 8B on one H100
source: rough estimates from data sheets and published figures, not measured
floor_ms: 6.5
base_ms: 0.5
token_us: 21
context_ns: 44
pair_ns: 0.82
draft_ms: 1.1
transfer_us: 4.4
tile: 1
kv_tokens: 467000
block_size: 16
