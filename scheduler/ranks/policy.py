"""The policy of one rank among several in lock-step.

While any rank `needs_others`, every rank gives a `report` after each turn of the engine's loop, and
must `hear` those of all. The ranks then take the same best length for the next step. Each fills it
from its own queue.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..job import BACKGROUND, NO_TARGET
from ..planner import Situation
from ..policy import Policy
from ..step.choice import Quote, best_length
from ..step.chunks import HOLD
from .timeline import SharedTimeline, Timing


class Report(NamedTuple):
    timing: Timing = Timing()
    quote: Quote = Quote()
    has_targets: bool = False
    needs_others: bool = False
    busy_for: float = 0.0  # the seconds left of its steps in flight, as far as it knows

    def quote_after(self, seconds: float) -> Quote:
        """Its answers wait for the slowest rank's step in flight, which it had yet to hear of."""
        delay = seconds - self.busy_for
        risks = tuple((slack - delay, reach, weight) for slack, reach, weight in self.quote.risks)
        return self.quote._replace(risks=risks)


class RankPolicy(Policy):
    timeline: SharedTimeline
    _timeline_class = SharedTimeline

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
        busy_for = self.timeline.next_start(now) - now
        report = Report(self.timeline.report(), needs_others=self.needs_others(), busy_for=busy_for)
        if not self._present:
            return report
        situation = self._situation(now)
        has_targets = self._has_targets(situation.decoding)
        return report._replace(quote=self._quote(situation), has_targets=has_targets)

    def hear(self, reports: Sequence[Report]) -> None:
        if any(report.needs_others for report in reports):
            self.timeline.hear([report.timing for report in reports])
            has_targets = any(report.has_targets for report in reports)
            busy_for = max(report.busy_for for report in reports)
            self._quotes = [report.quote_after(busy_for) for report in reports if has_targets]
        else:
            self.timeline.go_alone()
            self._quotes = ()

    def _step_length(self, situation: Situation) -> float:
        """A prompt that came since the last report joins a step that opens for others."""
        quotes = self._quotes
        if not any(quote.offers or quote.decodes for quote in quotes):
            return super()._step_length(situation)
        if not situation.bids.backlog and any(q.urgency > BACKGROUND for q in quotes):
            return HOLD  # background prompts would delay the first tokens of other ranks
        return best_length(quotes, self.cost.at_worst(1.0))
