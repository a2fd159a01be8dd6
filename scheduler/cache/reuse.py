"""Learn online how likely a finished request's blocks are to be asked for again, and when.

Every few blocks of each prompt leave a mark, which outlives the cache. A later prompt that finds
marks tells how long the pause was, whether or not the blocks survived it.
"""

from bisect import bisect_right
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

# Kinds of block, learned apart. From TURN up: a conversation's first turn, its second, and so on,
# each as typed or as pasted, which adds many marks at once and is followed up less often.
SHARED, SESSION, TURN = 0, 1, 2
_TURNS = 5
_PASTED_MARKS = 16
_PROMPT_KINDS = TURN + 2 * _TURNS
# Each is learned apart again for the commonest ways to end an answer. A tool call is one of them,
# in any model's tokens. An ending counts once it has this share, and this many answers.
_ENDINGS, _COMMON_SHARE, _COMMON_COUNT = 3, 0.1, 3
_KINDS = _PROMPT_KINDS * (1 + _ENDINGS)
_ENDINGS_MEMORY = 1024
# Ages in seconds, from a quarter of a second to three hours.
_EDGES = [0.0, *(0.25 * 2 ** (i / 2) for i in range(32))]
_WIDTHS = [end - start for start, end in pairwise(_EDGES)]
_MAX_MARKS = 400_000
# Before any evidence, the chance of reuse falls with age alike for all kinds, which is LRU.
_PRIOR_HAZARD = 0.01
_PRIOR_REQUESTS = 8
_REFIT_EVERY = 32
_MEMORY_REQUESTS = 20_000


@dataclass(slots=True, eq=False)
class Cohort:
    """The marks of one request that are of one kind."""

    kind: int
    turn: int
    known: int  # how many of the request's marks an earlier one had left
    alive: int = 0
    released: float | None = None
    bucket: int = 0


@dataclass(frozen=True, slots=True)
class Lineage:
    shared_marks: int  # the leading marks, which unrelated prompts branch off from
    shared: Cohort
    own: Cohort


class Endings:
    """Gives each common ending a number of its own, from 1. All others have 0."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._common: list[Hashable] = [None] * _ENDINGS
        self._total = 0

    def number(self, ending: Hashable) -> int:
        if self._total >= _ENDINGS_MEMORY:
            self._counts = +Counter({each: count // 2 for each, count in self._counts.items()})
            self._total //= 2
        counts, self._total = self._counts, self._total + 1
        counts[ending] += 1
        if ending not in self._common:
            rarest = min(self._common, key=counts.__getitem__)
            if counts[ending] < max(_COMMON_COUNT, _COMMON_SHARE * self._total, 2 * counts[rarest]):
                return 0
            self._common[self._common.index(rarest)] = ending
        return 1 + self._common.index(ending)


class ReuseModel:
    def __init__(self) -> None:
        self.fresh = 0.0  # the mean `value` of a request's own blocks as it ends
        self._endings = Endings()
        self._marks: OrderedDict[Hashable, Cohort] = OrderedDict()
        self._ageing: list[deque[Cohort]] = [deque() for _ in _WIDTHS]
        self._hits = [[0.0] * len(_WIDTHS) for _ in range(_KINDS)]
        self._survived = [[0.0] * len(_WIDTHS) for _ in range(_KINDS)]
        self._mean_marks = 1.0
        self._releases = 0
        self._values = [self._fit(kind) for kind in range(_KINDS)]

    def arrived(self, marks: Sequence[Hashable], session: bool, now: float) -> Lineage:
        """Equal marks must mean equal prefixes, as chained block hashes do."""
        self._age(now)
        known = shared = 0
        last = None
        for mark in marks:
            if (cohort := self._marks.pop(mark, None)) is None:
                break
            last, known = cohort, known + 1
            shared = known if cohort.kind == SHARED else shared
            cohort.alive -= 1
            if cohort.released is not None and cohort.bucket < len(_WIDTHS):
                self._hits[cohort.kind][cohort.bucket] += 1
        # A next turn goes on from where a prompt ended. Anything else is a branch.
        turn = 0
        if last and last.kind != SHARED and known > last.known:
            turn = last.turn + 1
        else:
            shared = known
        pasted = len(marks) - known > _PASTED_MARKS
        kind = SESSION if session else TURN + 2 * min(turn, _TURNS - 1) + pasted
        lineage = Lineage(shared, Cohort(SHARED, 0, known), Cohort(kind, turn, known))
        for index, mark in enumerate(marks):
            cohort = self._marks[mark] = lineage.shared if index < shared else lineage.own
            cohort.alive += 1
        while len(self._marks) > _MAX_MARKS:
            self._marks.popitem(last=False)[1].alive -= 1
        self._mean_marks += 0.01 * (max(1, len(marks)) - self._mean_marks)
        return lineage

    def released(self, lineage: Lineage, ending: Hashable, now: float) -> None:
        """The `ending` is its answer's last tokens. They settle the kind of its own blocks."""
        self._age(now)
        lineage.own.kind += _PROMPT_KINDS * self._endings.number(ending)
        self.fresh += (self.value(lineage.own.kind, 0.0) - self.fresh) / _REFIT_EVERY
        for cohort in (lineage.shared, lineage.own):
            if cohort.alive and cohort.released is None:
                cohort.released = now
                self._ageing[0].append(cohort)
        self._releases += 1
        if self._releases % _REFIT_EVERY == 0:
            keep = 1 - _REFIT_EVERY / _MEMORY_REQUESTS
            for counts in (*self._hits, *self._survived):
                counts[:] = [count * keep for count in counts]
            self._values = [self._fit(kind) for kind in range(_KINDS)]

    def value(self, kind: int, age: float) -> float:
        """The hits per second of memory that a block still promises, if kept for the best time."""
        return self._values[kind][min(bisect_right(_EDGES, age), len(_WIDTHS)) - 1]

    def _age(self, now: float) -> None:
        for bucket, cohorts in enumerate(self._ageing):
            while cohorts and now - (cohorts[0].released or 0.0) >= _EDGES[bucket + 1]:
                cohort = cohorts.popleft()
                cohort.bucket += 1
                self._survived[cohort.kind][bucket] += cohort.alive
                if cohort.alive and cohort.bucket < len(_WIDTHS):
                    self._ageing[cohort.bucket].append(cohort)

    def _fit(self, kind: int) -> list[float]:
        """The Gittins index of each age."""
        if self._releases and not (self._survived[kind][0] or self._hits[kind][0]):
            return self._values[kind]  # no request has been of this kind
        prior = _PRIOR_REQUESTS * self._mean_marks
        hazards = [
            (hits + prior * _PRIOR_HAZARD) / (hits + survived + prior)
            for hits, survived in zip(self._hits[kind], self._survived[kind], strict=True)
        ]
        values = []
        for first in range(len(hazards)):
            alive, seconds, best = 1.0, 0.0, 0.0
            for hazard, width in zip(hazards[first:], _WIDTHS[first:], strict=True):
                seconds += alive * width * (1 - hazard / 2)
                alive *= 1 - hazard
                best = max(best, (1 - alive) / seconds)
            values.append(best)
        return values
