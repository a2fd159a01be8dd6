"""Which free block is handed out next, and so which cached prefix is lost.

In order: blocks that cache nothing, sessions past their TTL, other finished work, live sessions,
and last the prefixes of queued requests. Every free block can be had, so retention blocks nobody.
"""

import heapq
import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from .reuse import ReuseModel

_EXPIRED, _FINISHED, _RETAINED = range(3)


class Eviction(str, Enum):
    REUSE = "reuse"
    LRU = "lru"
    WEIGHTED = "weighted"
    PARTITION = "partition"


@dataclass(frozen=True)
class CacheSettings:
    eviction: Eviction = Eviction.REUSE
    session_ttl: float = 1200.0
    weights: Mapping[str, float] = field(default_factory=dict)  # by tenant label
    shares: Mapping[str, float] = field(default_factory=dict)  # of all blocks, under PARTITION


class Lane(NamedTuple):
    """Blocks that differ only in age."""

    tenant: str
    kind: int
    retained: bool


@dataclass(slots=True, eq=False)
class _Run:
    """Blocks freed together. The last block of a prefix comes first: it is useless alone."""

    lane: Lane
    freed: float
    blocks: OrderedDict[int, None]


class FreeBlocks:
    def __init__(self, settings: CacheSettings, blocks: Sequence[int], model: ReuseModel) -> None:
        self.cached: Counter[str] = Counter()  # free blocks that hold a prefix, by tenant label
        self.evicted: Counter[str] = Counter()
        self.in_use: Counter[str] = Counter()  # by running requests; it counts against a share
        self._settings = settings
        self._model = model
        self._guaranteed = {name: share * len(blocks) for name, share in settings.shares.items()}
        self._empty = dict.fromkeys(reversed(blocks))
        self._lanes: dict[Lane, OrderedDict[_Run, None]] = {}
        self._runs: dict[int, _Run] = {}
        self._begun: _Run | None = None  # the last that blocks were taken from
        self._prefixes: dict[Hashable, Sequence[int]] = {}
        self._wanted: Counter[int] = Counter()
        # Wanted blocks whose turn has come. They stay in `_runs`, but are out of their lanes.
        self._spared: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._empty) + len(self._runs)

    def __iter__(self) -> Iterator[int]:
        return iter([*self._empty, *self._runs])

    def retained(self, now: float) -> int:
        runs = [run for lane, runs in self._lanes.items() if lane.retained for run in runs]
        return sum(len(run.blocks) for run in runs if now - run.freed <= self._settings.session_ttl)

    def add_empty(self, blocks: Iterable[int]) -> None:
        self._empty.update(dict.fromkeys(blocks))

    def add(self, blocks: Sequence[int], lane: Lane, now: float) -> None:
        run = _Run(lane, now, OrderedDict.fromkeys(blocks))
        self._lanes.setdefault(lane, OrderedDict())[run] = None
        self._runs.update(dict.fromkeys(blocks, run))
        self.cached[lane.tenant] += len(blocks)

    def remove(self, block: int) -> None:
        if (run := self._runs.pop(block, None)) is None:
            del self._empty[block]
            return
        self.cached[run.lane.tenant] -= 1
        if block in self._spared:
            del self._spared[block]
        else:
            self._unlink(block, run)

    def _unlink(self, block: int, run: _Run) -> None:
        del run.blocks[block]
        if not run.blocks:
            del self._lanes[run.lane][run]
            if not self._lanes[run.lane]:
                del self._lanes[run.lane]

    def want(self, request: Hashable, prefix: Sequence[int], now: float) -> None:
        """Say which cached blocks a queued request would use. An empty prefix withdraws that."""
        before = self._prefixes.pop(request, ())
        if prefix:
            self._prefixes[request] = prefix
        if prefix == before:
            return
        self._wanted.update(prefix)
        unwanted = []
        for block in reversed(before):
            self._wanted[block] -= 1
            if not self._wanted[block]:
                del self._wanted[block]
                if block in self._spared:
                    unwanted.append(block)
        if unwanted:
            lane = self._runs[unwanted[0]].lane
            for block in unwanted:
                self.remove(block)
            self.add(unwanted, lane, now)

    def take(self, count: int, now: float) -> list[int]:
        taken = [self._empty.popitem()[0] for _ in range(min(count, len(self._empty)))]
        while len(taken) < count:
            run = self._begun = self._least_valued(now) if self._lanes else None
            within_share = run is None or self._within_share(run.lane.tenant)
            # One tenant's queue must not eat into another's guarantee.
            if run is None or (within_share and self._spares_too_many()):
                taken.append(self._evict(next(iter(self._spared))))
                continue
            while run.blocks and len(taken) < count:
                block = next(iter(run.blocks))
                if block in self._wanted:
                    self._unlink(block, run)
                    self._spared[block] = None
                else:
                    taken.append(self._evict(block))
                if self._within_share(run.lane.tenant) != within_share:
                    break
        return taken

    def value_of_next(self, skip: int, count: int, now: float) -> float:
        """The mean hits a second that the blocks promise which would go after `skip` others."""
        start, total = len(self._empty) - skip, 0.0
        for run in heapq.merge(*self._lanes.values(), key=lambda run: self._worth(run, now)):
            if start >= count:
                break
            taken = min(count, start + len(run.blocks)) - max(0, start)
            total += max(0, taken) * self._model.value(run.lane.kind, max(0.0, now - run.freed))
            start += len(run.blocks)
        # What is not free yet belongs to requests that are about to end.
        return (total + min(count, max(0, count - start)) * self._model.fresh) / max(1, count)

    def _evict(self, block: int) -> int:
        self.evicted[self._runs[block].lane.tenant] += 1
        self.remove(block)
        return block

    def _within_share(self, tenant: str) -> bool:
        return self.cached[tenant] + self.in_use[tenant] <= self._guaranteed.get(tenant, -1)

    def _spares_too_many(self) -> bool:
        block = next(iter(self._spared), None)
        return block is not None and not self._within_share(self._runs[block].lane.tenant)

    def _least_valued(self, now: float) -> _Run:
        # Where pauses have a usual length, the run that was freed last may be the one to lose.
        ends = [next(iter(runs)) for runs in self._lanes.values()]
        ends += [next(reversed(runs)) for runs in self._lanes.values()]
        ends += [self._begun] if self._begun and self._begun.blocks else []
        return min(ends, key=lambda run: self._worth(run, now))

    def _worth(self, run: _Run, now: float) -> tuple[bool, int, float, float]:
        settings, lane, age = self._settings, run.lane, max(0.0, now - run.freed)
        tier = _FINISHED
        if lane.retained:
            tier = _RETAINED if age <= settings.session_ttl else _EXPIRED
        if settings.eviction is Eviction.WEIGHTED:
            value = settings.weights.get(lane.tenant, 1) / age if age else math.inf
        elif settings.eviction is Eviction.LRU or tier == _EXPIRED or run is self._begun:
            value = 0.0
        else:
            value = self._model.value(lane.kind, age)
        # At a tie, a request's own blocks go before the shared prefix that they hang from.
        return self._within_share(lane.tenant), tier, value, run.freed - lane.kind * 1e-9

    def forget(self) -> None:
        """The cache was reset, so no block holds a prefix."""
        blocks = list(self._runs)
        for block in blocks:
            self.remove(block)
        self.add_empty(blocks)
