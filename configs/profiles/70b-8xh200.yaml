version: 3
name: 70B on eight H200
source: rough estimates from data sheets and published figures, not measured
floor_ms: 10
base_ms: 4.4
token_us: 44
context_ns: 13
pair_ns: 0.64
draft_ms: 0.7
transfer_us: 1.4
tile: 1
kv_tokens: 2700000
block_size: 16
tensor_parallel_size: 8
