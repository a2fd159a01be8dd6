version: 3
name: 8B on one Ascend 910B
source: rough estimates from data sheets and published figures, not measured
floor_ms: 15
base_ms: 5
token_us: 70
context_ns: 100
pair_ns: 4.0
draft_ms: 1.8
transfer_us: 8.7
tile: 128
kv_tokens: 310000
block_size: 128
