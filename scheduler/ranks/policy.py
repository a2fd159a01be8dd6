"""The policy of one rank among several in lock-step.

While any rank `needs_others`, every rank gives a `report` after each turn of the engine's loop, and
must `hear` those of all. The ranks then hold or open the next step together. Each fills it from its
own queue.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..job import NO_TARGET
from ..order.lateness import Demand
from ..policy import Policy
from .budget import SharedBudget
from .report import Prompts, Report, agree, largest
from .timeline import SharedTimeline


class RankPolicy(Policy):
    timeline: SharedTimeline
    _budget: SharedBudget
    _timeline_class, _budget_class = SharedTimeline, SharedBudget

    @property
    def can_hold(self) -> bool:
        """Whether it could ever hold prefill back, whatever a reload or a request asks for."""
        return self.settings.chunking and not self._engine.decode_node

    def needs_others(self) -> bool:
        """Only a target makes a rank hold prefill back. A request may bring its own."""
        settings = self.settings
        return self.can_hold and (
            settings.target != NO_TARGET
            or any(tenant.target for tenant in settings.tenants.values())
            or any(job.target.tpot < math.inf for job in self.decoding)
        )

    def report(self, now: float) -> Report:
        timing = self.timeline.report()
        if not self._present:
            return Report(timing, needs_others=self.needs_others())
        start = self.timeline.next_start(now)
        # A longer step would not help prompts that wait for a seat or for memory.
        demand = self._demand(start) if self._has_prefill() else Demand()
        decoding = [job for job in self.decoding if not job.ending]
        step = self._next_step(decoding)
        step = replace(step, decodes=largest([step.decodes, self.timeline.decodes]))
        situation = replace(self._situation(decoding, start), demand=demand)
        need = (self._budget.need if demand.tokens else self._budget.limits)(step, situation)
        prompts = Prompts(demand.tokens, demand.prefill_time, demand.oldest_wait)
        return Report(timing, need, prompts, situation.has_targets, self.needs_others())

    def hear(self, reports: Sequence[Report]) -> None:
        if any(report.needs_others for report in reports):
            self.timeline.hear([report.timing for report in reports])
            self._budget.agreed = agree(reports)
        else:
            self.timeline.go_alone()
            self._budget.agreed = None
