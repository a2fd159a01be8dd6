"""Keep `max_running` and the queue's limits over all of a server's data-parallel ranks together.

Each rank runs an even share of a tenant's `max_running` by itself. Once a rank wants more, the
tenant is contested, and its places are granted from here one by one, the most urgent first. Each
rank also keeps the whole queue limits by itself, and whatever the ranks together hold beyond them
is shed from here.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

import msgspec

from ascend_serving.engine.compat.recording import engine_callers
from ascend_serving.engine.launch.resolved import policy_of
from ascend_serving.engine.log import logger
from ascend_serving.engine.protocol import LIST_QUEUE, SHARE_LIMITS, Load, Orders, QueuedRequest
from ascend_serving.scheduler.admission.overload import Backlog, Shed
from ascend_serving.scheduler.job import Job
from ascend_serving.scheduler.order.factory import make_order
from ascend_serving.scheduler.order.quota import Places
from ascend_serving.scheduler.settings import OrderName, Settings
from ascend_serving.server.lifecycle.drain import Drain

_ROUND_SECONDS = 0.1
_RETRY_SECONDS = 1.0
Rank = Callable[..., Awaitable[Any]]  # calls one engine's method by its name


async def keep_limits(engine_client: Any, drain: Drain) -> None:
    limits = RankLimits()
    with drain.waiting_for_call():
        while not (drain.has_begun or engine_client.errored):
            policy, ranks = policy_of(engine_client.vllm_config), engine_callers(engine_client)
            assert policy
            try:
                has_news = await limits.exchange(ranks, policy)
            except Exception as error:
                logger.warning_once("The ranks could not compare their loads: %s", str(error))
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                await asyncio.sleep(0 if has_news else _ROUND_SECONDS)
        # Other API processes may drain for longer, and their requests must not wait for a grant.
        alone = (rank(SHARE_LIMITS, 1, tuple(Orders())) for rank in engine_callers(engine_client))
        await asyncio.gather(*alone, return_exceptions=True)


class RankLimits:
    def __init__(self) -> None:
        self._settings: Settings | None = None
        self._grants: dict[str, Counter[int]] = {}  # for each contested tenant, by rank
        self._recalled: set[tuple[int, str]] = set()  # each a rank and a request
        self._refusals: dict[int, dict[str, str]] = {}  # for each rank, by request
        self._spared: set[tuple[int, str]] = set()  # queued when the settings last changed
        self._first = 0  # the rank that wins a tie for a place

    async def exchange(self, ranks: Sequence[Rank], settings: Settings) -> bool:
        """Send what the last round decided, and decide anew. True if there is more to send."""
        grants, recalled, refusals = self._grants, self._recalled, self._refusals
        # If the calls fail, no place may be granted twice.
        self._grants, self._refusals = {tenant: Counter() for tenant in grants}, {}

        async def send(index: int, rank: Rank) -> Load:
            places = {tenant: by_rank[index] for tenant, by_rank in grants.items()}
            yielding = [request for holder, request in recalled if holder == index]
            orders = Orders(places, yielding, refusals.get(index, {}))
            return msgspec.convert(await rank(SHARE_LIMITS, len(ranks), tuple(orders)), Load)

        loads = await asyncio.gather(*starmap(send, enumerate(ranks)))
        self._share_out(loads, settings, contested=grants)

        is_reloaded, self._settings = self._settings not in (None, settings), settings
        if _is_over_a_limit(loads, settings):
            queued = await _queued_on(ranks)
            if is_reloaded:
                self._spared = {(index, job.id) for job, index in queued.items()}
            spared = {job for job, index in queued.items() if (index, job.id) in self._spared}
            for shed in _excess(queued, settings, spared):
                self._refusals.setdefault(queued[shed.job], {})[shed.job.id] = shed.refusal.value
        news = self._refusals, self._grants.keys() - grants.keys(), self._recalled - recalled
        return any(news) or any(self._grants.values())

    def _share_out(self, loads: list[Load], settings: Settings, contested: Collection[str]) -> None:
        self._grants, self._recalled = {}, set()
        for tenant in {tenant for load in loads for tenant in load.places}:
            limit = settings.tenant(tenant).max_running
            parts = [load.places.get(tenant, Places()) for load in loads]
            if not any(part.wanted or part.taken > limit // len(loads) for part in parts):
                continue
            # Nothing is granted until the ranks have stopped taking places by themselves.
            self._grants[tenant] = Counter()
            if tenant in contested:
                self._grants[tenant] = self._grant(limit - sum(p.taken for p in parts), parts)
                self._recalled.update(_outranked(parts, self._grants[tenant]))

    def _grant(self, free: float, parts: Sequence[Places]) -> Counter[int]:
        """Each place goes to the most urgent request. Among equals, to the rank that has fewest."""
        granted: Counter[int] = Counter()

        def claim(rank: int) -> tuple[float, int]:
            part, has = parts[rank], granted[rank]
            return math.inf if part.starved and not has else part.wanted[has], -part.taken - has

        for _ in range(int(min(free, sum(len(part.wanted) for part in parts)))):
            in_turn = [(self._first + step) % len(parts) for step in range(len(parts))]
            rank = max((r for r in in_turn if granted[r] < len(parts[r].wanted)), key=claim)
            granted[rank] += 1
            self._first = rank + 1
        return granted


def _outranked(parts: Sequence[Places], granted: Counter[int]) -> Iterator[tuple[int, str]]:
    """The running requests that a more urgent one would displace, were both on one rank."""
    wanted = [each for rank, part in enumerate(parts) for each in part.wanted[granted[rank] :]]
    held = [(at, rank, id_) for rank, part in enumerate(parts) for id_, at in part.yield_at.items()]
    held.sort(key=lambda each: each[0])
    for urgency, (yields_at, rank, id_) in zip(sorted(wanted, reverse=True), held, strict=False):
        if urgency >= yields_at:
            yield rank, id_


def _is_over_a_limit(loads: list[Load], settings: Settings) -> bool:
    by_tenant = sum((Counter(load.queued_by_tenant) for load in loads), Counter[str]())
    return (
        sum(load.queued for load in loads) > settings.queue.requests
        or sum(load.queued_tokens for load in loads) > settings.queue.tokens
        or any(count > settings.tenant(name).max_queued for name, count in by_tenant.items())
    )


async def _queued_on(ranks: Sequence[Rank]) -> dict[Job, int]:
    """Each queued request, with its rank."""
    lists = await asyncio.gather(*(rank(LIST_QUEUE) for rank in ranks))
    queued = [(QueuedRequest(*each), rank) for rank, listed in enumerate(lists) for each in listed]
    sizes = Counter(request.call for request, _ in queued)
    return {
        Job(
            id=request.id,
            arrival=-request.waited,
            prefill=request.tokens,
            max_tokens=None,
            tenant=request.tenant,
            urgency=request.urgency,
            promoted=request.promoted,
            call=request.call,
            call_size=sizes[request.call] if request.call else 1,
        ): rank
        for request, rank in queued
    }


def _excess(queued: Collection[Job], settings: Settings, spared: Collection[Job]) -> Iterator[Shed]:
    """The requests that one engine would have shed, had all of these arrived there."""
    backlog, order = Backlog(), make_order(replace(settings, order=OrderName.ARRIVAL))
    backlog.configure(settings, order)
    for job in sorted(queued, key=lambda job: job.arrival):
        shed = [] if job in spared else backlog.shed_for(job)
        backlog.add(job)
        order.put(job)
        for each in shed:
            backlog.discard(each.job)
            order.discard(each.job)
        yield from shed
