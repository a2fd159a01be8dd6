"""How long the next step may take: what the decodes have in the bank, and what prefill is owed."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from ..admission.memory import HISTORY
from ..cost.model import FULL_STEP, CostModel
from ..job import Job
from ..order.lateness import AIM, Demand
from .efficiency import NextStep
from .slack import TPOT_AIM, next_token_due

# Waiting prompts earn this part of the prefill that an engine with no target would give them.
PREFILL_FLOOR = 0.8
# Prompts wait for the decodes' sake for at most this part of the TTFT at a stretch, and are owed
# at most this part of a request's mean latency.
_PATIENCE = 0.25


@dataclass(frozen=True, slots=True)
class Allowance:
    seconds: float  # the step's predicted time stays under this
    least_tokens: int = 0  # but it takes this much prefill in any case


HOLD = Allowance(0.0)


@dataclass(frozen=True, slots=True)
class Situation:
    """The next step, before any prefill. The targets are the tightest of those who are present."""

    decoding: Collection[Job]
    start: float
    in_flight: float  # the predicted time of the steps before it
    demand: Demand
    prefill_share: float
    arrival_gap: float  # between the last two requests: after a lull, no other is expected soon
    ttft: float
    max_gap: float


class Budget:
    def __init__(self, cost: CostModel) -> None:
        self.withheld = 0.0  # prefill time given up for the decodes' sake, and not yet made up
        self._cost = cost
        self._debt = 0.0  # the part of that which the floor promised
        self._paying = False
        self._held = 0.0  # how long prompts have been held since one last finished
        self._latency, self._completed = 1.0, 1

    def allow(self, step: NextStep, now: Situation) -> Allowance:
        if now.ttft == math.inf and all(job.target.tpot == math.inf for job in now.decoding):
            return Allowance(math.inf)
        demand, hold, full = now.demand, _PATIENCE * now.ttft, step.time(FULL_STEP)
        # A new prompt waits for two steps in flight.
        longest = max(full, hold / 2)
        # Those who wait now will take half of the backlog, on average.
        most_owed = min(now.ttft, _PATIENCE * max(self._latency, demand.prefill_time / 2))
        # Paying costs every decode its target, so the debt is paid seldom and in full.
        self._paying = self._debt > (0 if self._paying else most_owed)
        if self._paying or demand.share >= 1 or not now.decoding:
            return Allowance(longest, step.min_chunk)

        bank = self.bank(step, now)
        # A step longer than a full one gains little, and the decodes ride along with each step.
        cap = min(full if bank < math.inf else longest, self._cost.safe(now.max_gap))
        cap = max(cap, step.time(step.min_chunk))
        if bank >= cap or self._held >= hold:
            bank = cap
        efficient = step.efficient_chunk
        wanted = int(min(efficient, demand.tokens or efficient))
        worthwhile = step.time(wanted) + wanted * demand.attention_per_token
        # Every decode pays a small step's fixed cost. Prompts wait as long in all, to share it.
        for_more = min(step.waste(wanted) * len(now.decoding), hold) if wanted < efficient else 0
        if bank < min(cap, worthwhile) or max(demand.oldest_wait, now.arrival_gap) < for_more:
            return HOLD
        if bank == cap:
            self._held = 0.0
        return Allowance(bank, max(step.min_chunk, wanted * (bank >= worthwhile)))

    def bank(self, step: NextStep, now: Situation) -> float:
        """The longest step that keeps every decode on time, of those that can be."""
        demand = now.demand
        # A client's own target must not cost anyone else a first token.
        longest_wait = demand.oldest_wait + demand.prefill_time / now.prefill_share
        due = next_token_due(
            now.decoding,
            now.start,
            step.plain / step.tokens_each,
            catch_up=_PATIENCE * min(now.ttft, self._latency),
            own_targets=longest_wait <= AIM * now.ttft,
            # Background work leaves something in the bank for the prompts to come.
            aim=TPOT_AIM if demand.tokens else AIM,
        )
        return self._cost.safe(due - now.start + now.in_flight) - now.in_flight

    def spent(self, seconds: float, prefill: float, withheld: float, held_back: bool) -> None:
        """Of a step's time, the waiting prompts got `prefill`, and were denied `withheld`."""
        if held_back and withheld >= prefill:
            self._held += seconds
        self.withheld += withheld
        self._debt = max(0.0, self._debt + PREFILL_FLOOR * (prefill + withheld) - prefill)

    def prompt_finished(self) -> None:
        self._held = 0.0

    def caught_up_to(self, backlog: float) -> None:
        """No more can have been withheld than is left to do."""
        self.withheld = min(self.withheld, backlog)
        self._debt = min(self._debt, self.withheld)
        self._held *= backlog > 0

    def completed(self, latency: float) -> None:
        self._completed += 1
        self._latency += (latency - self._latency) / min(self._completed, HISTORY)
