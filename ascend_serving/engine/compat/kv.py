"""What we touch in vLLM's KV cache manager."""

from typing import Any, NamedTuple

from ascend_serving.engine.compat.symbol import Symbol

_COORDINATOR = "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator"
_UTILS = "vllm.v1.core.kv_cache_utils"
_COUNT = (
    f"{_COORDINATOR}.get_num_blocks_to_allocate(self, request_id=, num_tokens=, "
    "new_computed_blocks=, num_encoder_tokens=, total_computed_tokens=, num_tokens_main_model=, "
    "apply_admission_cap="
)
_FIND = f"{_COORDINATOR}.find_longest_cache_hit(self, block_hashes, max_cache_hit_length"

COUNT_BLOCKS = Symbol(f"{_COUNT}, num_local_computed_tokens=)", f"{_COUNT})")
FIND_HIT = Symbol(f"{_FIND}, num_request_tokens=)", f"{_FIND})")
HIT_LIMIT = Symbol(
    "vllm.v1.request:Request.get_max_cache_hit_length(self)",
    "vllm.v1.request:Request.skip_reading_prefix_cache",
)
HASHER = Symbol(
    f"{_UTILS}:get_request_block_hasher(hash_block_size, caching_hash_fn, "
    "num_hash_lookahead_tokens=)",
    f"{_UTILS}:get_request_block_hasher(hash_block_size, caching_hash_fn)",
    f"{_UTILS}:get_request_block_hasher(block_size, caching_hash_fn)",
)
HASH_LOOKAHEAD = Symbol("vllm.config:VllmConfig.num_hash_lookahead_tokens", since="0.35")
WATERMARK = Symbol("vllm.v1.core.kv_cache_manager:KVCacheManager.watermark_blocks", since="0.30")
OWN_HASHER = Symbol("vllm.v1.request:Request._block_hasher")
MANAGERS = Symbol(f"{_COORDINATOR}.single_type_managers")
FORGET = Symbol(
    "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager.free(self, request_id)"
)
MAMBA_MANAGER = Symbol("vllm.v1.core.single_type_kv_cache_manager:MambaManager")
FREE_QUEUE = Symbol("vllm.v1.core.block_pool:BlockPool.free_block_queue")

# A pool calls these two only while it is built, before we replace its queue.
_AT_START = {"popleft", "append"}


class CacheHit(NamedTuple):
    blocks: list[Any]
    tokens: int
    # Where a hybrid model's attention layers have more cached than there is a state for.
    shared_prefix: int = 0


def reads_cache(manager: Any, request: Any) -> bool:
    return manager.enable_caching and _hit_limit(request) > 0


def _hit_limit(request: Any) -> int:
    if HIT_LIMIT.name == "get_max_cache_hit_length":
        return request.get_max_cache_hit_length()
    return 0 if request.skip_reading_prefix_cache else request.num_tokens - 1


def find_hit(scheduler: Any, request: Any, spare: int = 0) -> CacheHit:
    """Like `get_computed_blocks`, but it leaves the hit-rate statistics alone."""
    manager = scheduler.kv_cache_manager
    if not reads_cache(manager, request):
        return CacheHit([], 0)
    groups, tokens, *stateless = manager.coordinator.find_longest_cache_hit(
        request.block_hashes,
        _hit_limit(request) - spare,
        **FIND_HIT.only_taken(num_request_tokens=request.num_tokens),
    )
    blocks = [block for group in groups for block in group]
    # A vLLM that reports the shared prefix also ends a chunk there by itself.
    unaided = scheduler.aligns_to_blocks and not stateless
    return CacheHit(blocks, tokens, _attention_hit(scheduler, request) if unaided else 0)


def _attention_hit(scheduler: Any, request: Any) -> int:
    pool, blocks = scheduler.kv_cache_manager.block_pool, 0
    attention = [index for index, is_state in enumerate(holds_state(scheduler)) if not is_state]
    for block_hash in request.block_hashes if attention else ():
        if not pool.get_cached_block(block_hash, attention):
            break
        blocks += 1
    # With a draft model, a lookup drops the last block that it matches.
    size = scheduler.cache_config.block_size
    return (blocks * pool.hash_block_size // size - scheduler.use_eagle) * size


def holds_state(scheduler: Any) -> list[bool]:
    """For each group of layers, whether it keeps a Mamba state in place of keys and values."""
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    return [isinstance(manager, MAMBA_MANAGER.get()) for manager in managers]


def count_blocks(manager: Any, tokens: int, with_lookahead: int, computed: int = 0) -> int:
    """The blocks that a new request of this length would take."""
    request_id = object()
    blocks = manager.coordinator.get_num_blocks_to_allocate(
        request_id=request_id,
        num_tokens=with_lookahead,
        new_computed_blocks=manager.empty_kv_cache_blocks.blocks,
        num_encoder_tokens=0,
        total_computed_tokens=computed,
        num_tokens_main_model=tokens,
        apply_admission_cap=True,
        **COUNT_BLOCKS.only_taken(num_local_computed_tokens=computed),
    )
    for group in manager.coordinator.single_type_managers:
        group.free(request_id)  # some note each id that they are asked about
    return blocks


def watermark_blocks(manager: Any) -> int:
    """What `--watermark` keeps free of new requests while others run."""
    return WATERMARK.read(manager, 0)


def block_hasher(config: Any, block_size: int) -> Any:
    from vllm.utils.hashing import get_hash_fn_by_name

    function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
    lookahead = HASH_LOOKAHEAD.read(config, 0)
    return HASHER.get()(
        block_size, function, **HASHER.only_taken(num_hash_lookahead_tokens=lookahead)
    )


def share_first_blocks(request: Any, shared: list[Any]) -> None:
    """Give its first blocks these hashes. Each later block keeps the one that it would have."""
    if not shared:
        return
    hasher, own = request._block_hasher, request.block_hashes[: len(shared)]
    request.block_hashes[: len(own)] = shared[: len(own)]

    def from_its_own(request: Any) -> list[Any]:
        # vLLM derives a new block's hash from the last, and a shared one has no salt in it.
        hashes = request.block_hashes
        if not 0 < len(hashes) <= len(own):
            return hasher(request)
        last, hashes[-1] = hashes[-1], own[len(hashes) - 1]
        new = hasher(request)
        hashes[-1] = last
        return new

    request._block_hasher = from_its_own


def missing_from_free_queue(ours: type, pool: Any) -> list[str]:
    """The methods of vLLM's own free list that `ours` lacks."""
    theirs = {name for name in vars(type(pool.free_block_queue)) if not name.startswith("_")}
    return sorted(theirs - _AT_START - set(dir(ours)))


def replace_free_queue(pool: Any, queue: Any) -> None:
    pool.free_block_queue = queue
