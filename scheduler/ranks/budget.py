"""The step's length as the ranks have agreed it."""

import math
from dataclasses import replace

from ..step.budget import HOLD, Allowance, Budget, Need, Situation
from ..step.efficiency import NextStep
from .report import Agreement


class SharedBudget(Budget):
    """While it does not hear from the other ranks, it goes by its own bank."""

    # The decodes of every rank pay for a debt, so it may grow larger first.
    credit = 2 * Budget.credit
    agreed: Agreement | None = None

    def allow(self, step: NextStep, now: Situation) -> Allowance:
        if self.agreed is None:
            return super().allow(step, now)
        if self.agreed.prompts.tokens and not now.demand.tokens:
            return HOLD  # background prompts would delay the first tokens of other ranks
        if now.demand.tokens and not self.agreed.prompts.tokens and self.agreed.need.decoding:
            return HOLD  # the ranks decide once they have heard of these prompts
        if not (self.agreed.has_targets or now.has_targets):
            return Allowance(math.inf)
        need = self.agreed.need if self.agreed.has_targets else self.need(step, now)
        return self.grant(step, now.demand, need)

    def need(self, step: NextStep, now: Situation) -> Need:
        """The next prompt of any rank could share a step."""
        ranks = self.agreed.ranks if self.agreed else 1
        return super().need(step, replace(now, arrival_gap=now.arrival_gap / ranks))

    def bank(self, step: NextStep, now: Situation) -> float:
        """What the decodes may keep for themselves depends on the prompts of every rank."""
        if self.agreed and self.agreed.prompts.oldest_wait > now.demand.oldest_wait:
            now = replace(now, demand=replace(now.demand, **self.agreed.prompts._asdict()))
        return super().bank(step, now)
