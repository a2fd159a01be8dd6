"""The one score of a run, be it simulated or real."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ascend_serving.config.launch.classes import target_of
from ascend_serving.config.schema import SchedulerKeys
from ascend_serving.scheduler.job import NO_TARGET, Target
from ascend_serving.scheduler.settings import Settings, Tenant
from ascend_serving.traces.run import Record

SHARE = NO_TARGET.attainment


class Score(NamedTuple):
    attainment: float  # of all the requests that have a target
    short: dict[str, float]  # that of each tenant who gets less than its `slo.attainment`
    worst_wait: float
    is_overdue: bool  # some request waited past its `max_ttft_ms`

    @property
    def is_met(self) -> bool:
        return not (self.short or self.is_overdue)


@dataclass(frozen=True)
class Goal:
    """Each listed tenant is judged apart, by its own target. Background work has none."""

    target: Target
    tenants: Mapping[str, Tenant] = field(default_factory=dict)
    least_bound: float = 0  # no scheduler can keep a `max_ttft_ms` that one prompt fills by itself

    @classmethod
    def of(cls, keys: SchedulerKeys) -> "Goal":
        tenants = {
            name: Tenant(
                target=target_of(each.slo) if each.slo else None, background=each.background
            )
            for name, each in keys.tenants.items()
        }
        return cls(target_of(keys.slo), tenants)

    @functools.cached_property
    def _settings(self) -> Settings:
        return Settings(0, target=self.target, tenants=self.tenants)

    def label_of(self, record: Record) -> str:
        """Requests with no tenant, or an unlisted one, are judged together."""
        return self._settings.label(record.tenant or "")

    def target_of(self, record: Record) -> Target | None:
        target = self._settings.target_of(record.tenant or "")
        is_set = min(target.ttft, target.tpot) < math.inf
        return target if is_set and not self.is_background(record) else None

    def is_background(self, record: Record) -> bool:
        return record.background or self._settings.tenant(record.tenant or "").background

    def targets_of(self, records: Iterable[Record]) -> set[Target]:
        return set(filter(None, map(self.target_of, records)))

    def score(self, records: Iterable[Record], now: float = math.inf) -> Score:
        """Before the run has ended, a request counts as on time for as long as it may yet be."""
        counts, hits, wanted = Counter[str](), Counter[str](), dict[str, float]()
        worst, is_overdue = 0.0, False
        for record in records:
            if target := self.target_of(record):
                counts[label := self.label_of(record)] += 1
                hits[label] += not record.has_missed(target, now)
                wanted[label], worst = target.attainment, max(worst, wait := record.wait(now))
                is_overdue |= wait > max(target.max_ttft, self.least_bound)
        shares = {label: hits[label] / counts[label] for label in counts}
        short = {label: share for label, share in shares.items() if share < wanted[label] - 1e-9}
        return Score(hits.total() / counts.total() if counts else 1, short, worst, is_overdue)
