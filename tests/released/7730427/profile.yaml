version: 1
name: 32B on four Ascend 910B
source: rough estimates from data sheets and published figures, not measured
floor_ms: 35
base_ms: 30
token_us: 110
context_ns: 53
pair_ns: 8.0
tile: 128
kv_tokens: 600000
block_size: 128
