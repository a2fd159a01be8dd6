"""The policy of one rank among several in lock-step.

After each turn of the engine's loop, every rank gives a `report` and must `hear` those of all. The
ranks then hold or open the next step together. Each fills it from its own queue.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..order.lateness import Demand
from ..policy import Policy
from .budget import SharedBudget
from .report import Prompts, Report, agree, largest
from .timeline import SharedTimeline


class RankPolicy(Policy):
    timeline: SharedTimeline
    _budget: SharedBudget
    _timeline_class, _budget_class = SharedTimeline, SharedBudget

    def report(self, now: float) -> Report:
        timing = self.timeline.report()
        if not self._present:
            return Report(timing)
        start = self.timeline.next_start(now)
        # A longer step would not help prompts that wait for a seat or for memory.
        demand = self._demand(start) if self._has_prefill() else Demand()
        decoding = [job for job in self.decoding if not job.ending]
        step = self._next_step(decoding)
        step = replace(step, decodes=largest([step.decodes, self.timeline.decodes]))
        situation = replace(self._situation(decoding, start), demand=demand)
        need = (self._budget.need if demand.tokens else self._budget.limits)(step, situation)
        prompts = Prompts(demand.tokens, demand.prefill_time, demand.oldest_wait)
        return Report(timing, need, prompts, situation.has_targets)

    def hear(self, reports: Sequence[Report]) -> None:
        self.timeline.hear([report.timing for report in reports])
        self._budget.agreed = agree(reports)
