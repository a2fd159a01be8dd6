"""The one score of a run, be it simulated or real."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ascend_serving.scheduler.job import Target
from ascend_serving.scheduler.settings import Settings, Tenant
from ascend_serving.traces.run import Record

SHARE = 0.9


class Score(NamedTuple):
    attainment: float  # of all the requests that have a target
    lowest: float  # that of the tenant who fares worst
    worst_wait: float
    is_overdue: bool  # some request waited past its `max_ttft_ms`


@dataclass(frozen=True)
class Goal:
    """Each listed tenant is judged apart, by its own target. Background work has none."""

    target: Target
    tenants: Mapping[str, Tenant] = field(default_factory=dict)
    share: float = SHARE
    least_bound: float = 0  # no scheduler can keep a `max_ttft_ms` that one prompt fills by itself

    @functools.cached_property
    def _settings(self) -> Settings:
        return Settings(0, target=self.target, tenants=self.tenants)

    def target_of(self, record: Record) -> Target | None:
        tenant = self._settings.tenant(record.tenant or "")
        return None if record.background or tenant.background else tenant.target or self.target

    def score(self, records: Iterable[Record], now: float = math.inf) -> Score:
        """Before the run has ended, a request counts as on time for as long as it may yet be."""
        counts, hits = Counter[str](), Counter[str]()
        worst, is_overdue = 0.0, False
        for record in records:
            if target := self.target_of(record):
                counts[tenant := self._settings.label(record.tenant or "")] += 1
                hits[tenant] += not record.has_missed(target, now)
                worst = max(worst, wait := record.wait(now))
                is_overdue |= wait > max(target.max_ttft, self.least_bound)
        lowest = min((hits[name] / counts[name] for name in counts), default=1)
        return Score(hits.total() / counts.total() if counts else 1, lowest, worst, is_overdue)

    def is_met(self, score: Score) -> bool:
        return score.lowest >= self.share - 1e-9 and not score.is_overdue

    def has_targets(self, records: Iterable[Record]) -> bool:
        return any(self.target_of(record) not in (None, Target()) for record in records)
