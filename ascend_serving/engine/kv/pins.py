"""Pinned prompts: the scheduler computes each as a request of its own, then holds its blocks."""

import functools
import multiprocessing
import uuid
from itertools import takewhile
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request, RequestStatus

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.cache import CachePlan, Pinned
from ascend_serving.engine.compat import kv
from ascend_serving.engine.inputs.terms import cache_salt
from ascend_serving.engine.log import logger
from ascend_serving.engine.protocol import read_terms


class Pins:
    def __init__(self, scheduler: Any, plan: CachePlan | None) -> None:
        self._scheduler = scheduler
        self._pool = scheduler.kv_cache_manager.block_pool
        self._size = scheduler.block_size
        self._all = [pin for pin in (plan.pins if plan else ()) if self._fills_a_block(pin)]
        self._due = list(self._all)
        self._computing: str | None = None
        self._held: dict[int, Any] = {}
        self._hasher = kv.block_hasher(scheduler.vllm_config, self._pool.hash_block_size)
        self._longest = max((len(pin.tokens) for pin in self._all), default=0)
        self.blocks = self._distinct_blocks() * len(scheduler.kv_cache_config.kv_cache_groups)
        if plan:
            self._check_cap(plan.max_pinned_share)

    @functools.cached_property
    def _public(self) -> set[Any]:
        """The hashes of the pins that serve everyone. vLLM seeds its hash after we are built."""
        return {h for p in self._all if not p.tenant for h in self._request("", p).block_hashes}

    def _fills_a_block(self, pin: Pinned) -> bool:
        if len(pin.tokens) < self._size:
            logger.warning(
                "A pinned prompt of %d tokens has no effect: only whole blocks of %d are cached.",
                len(pin.tokens), self._size,
            )  # fmt: skip
        return len(pin.tokens) >= self._size

    def _distinct_blocks(self) -> int:
        blocks = set()
        for pin in self._all:
            chain = hash(pin.tenant)
            for end in range(self._size, len(pin.tokens) + 1, self._size):
                blocks.add(chain := hash((chain, pin.tokens[end - self._size : end])))
        return len(blocks)

    def _check_cap(self, share: float) -> None:
        allowed = int(self._pool.get_num_free_blocks() * share)
        if self.blocks <= allowed:
            return
        error = LaunchError(
            f"cache.pinned takes {self.blocks} blocks of {self._size} tokens, but max_pinned_share "
            f"{share:g} of this KV cache is {allowed}. Pin less, or raise the share or the cache."
        )
        if multiprocessing.parent_process() is None:
            raise error
        logger.error("%s", error)  # vLLM would log an exception with its traceback
        raise SystemExit(2)

    @property
    def ready(self) -> bool:
        return not self._due

    @property
    def tokens(self) -> int:
        return len(self._held) * self._size

    def next_request(self) -> Request | None:
        """One at a time, so that they never meet the queue's limits."""
        if self._computing or not self._due:
            return None
        self._computing = f"pinned-{uuid.uuid4().hex}"
        return self._request(self._computing, self._due[0])

    def _request(self, request_id: str, pin: Pinned) -> Request:
        params = SamplingParams(max_tokens=1, temperature=0, extra_args={"tenant": pin.tenant})
        salt = pin.tenant and cache_salt(pin.tenant)
        # A lookup never matches a prompt's last token, so one more follows the pin.
        tokens = [*pin.tokens[: len(pin.tokens) // self._size * self._size], pin.tokens[-1]]
        return Request(request_id, tokens, params, None, cache_salt=salt, block_hasher=self._hasher)

    def keep_apart(self, request: Request, tenant: str) -> None:
        """Let a request hit only its tenant's blocks, and those of the pins that serve everyone."""
        if request.request_id == self._computing:
            return
        if read_terms(request) is None:  # a server salts its requests itself
            request.cache_salt = cache_salt(tenant, request.cache_salt)
            request.block_hashes = []
            request.update_block_hashes()
        if (
            self._public
            and request.cache_salt == cache_salt(tenant)
            and request.prompt_embeds is None
        ):
            unsalted = Request(
                "",
                request.prompt_token_ids[: self._longest + 1],
                request.sampling_params,
                request.pooling_params,
                mm_features=request.mm_features,
                lora_request=request.lora_request,
                block_hasher=self._hasher,
            )
            kv.share_first_blocks(
                request, [*takewhile(self._public.__contains__, unsalted.block_hashes)]
            )

    def ended(self, request: Request) -> None:
        """Call this before vLLM frees the request's blocks."""
        if request.request_id != self._computing:
            return
        self._computing = None
        if request.status in (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED):
            self._due.pop(0)
            blocks = kv.find_hit(self._scheduler, request).blocks
            new = [b for b in blocks if not b.is_null and b.block_id not in self._held]
            self._pool.touch(new)
            self._held.update((block.block_id, block) for block in new)

    def release(self) -> None:
        """Let the cache be reset. Every pin is then computed again."""
        self._pool.free_blocks(reversed(self._held.values()))
        self._held.clear()
        # The one being computed stays first.
        self._due += [pin for pin in self._all if pin not in self._due]
