"""How long the next step may take: what the decodes have in the bank, and what prefill is owed."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ..admission.memory import HISTORY
from ..cost.model import FULL_STEP, SAME_COST, CostModel
from ..job import Job
from ..order.lateness import AIM, Demand
from .efficiency import NextStep
from .slack import TPOT_AIM, next_token_due

# While prompts wait, the device does at least this part of the work that it would with no target.
FLOOR = 0.9
# Prompts are in a hurry once their wait and their prefill add up to this part of the TTFT.
_HURRY = 2 / 3
# Until then, a step is at most this many plain ones, plus the fixed cost of any prefill.
_EASY = 2.5
# Even in a hurry, they wait for the decodes' sake for this part of the TTFT at a stretch.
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
    tpot: float
    max_gap: float
    short_output: int

    @property
    def has_targets(self) -> bool:
        return self.ttft < math.inf or any(job.target.tpot < math.inf for job in self.decoding)


class Need(NamedTuple):
    """What decides the next step's length, in seconds. Ranks in lock-step pool theirs."""

    bank: float = math.inf
    cap: float = math.inf
    longest: float = math.inf  # in place of both, when the decodes have no say
    decoding: bool = False
    least: float = 0.0  # a shorter step is not worth its fixed cost; infinite, to wait for more
    enough: float = math.inf  # for prompts that are in no hurry: the rest stays in the bank
    overdue: bool = False  # prompts have been held for long enough
    paying: bool = False  # the debt to the floor
    late: bool = False  # `max_ttft` takes the whole device


def _worthwhile(step: NextStep, demand: Demand) -> tuple[int, float]:
    """The least prefill that is worth a step, and that step's time."""
    wanted = int(min(step.efficient_chunk, demand.tokens or step.efficient_chunk))
    return wanted, step.time(wanted) + wanted * demand.attention_per_token


class Budget:
    credit = _PATIENCE  # prompts are owed at most this part of a request's mean latency

    def __init__(self, cost: CostModel) -> None:
        self.withheld = 0.0  # prefill time given up for the decodes' sake, and not yet made up
        self._cost = cost
        self._debt = 0.0  # the part of that which the floor promised
        self._paying = False
        self._held = 0.0  # how long prompts have been held since one last finished
        self.latency, self._completed = 1.0, 1

    def allow(self, step: NextStep, now: Situation) -> Allowance:
        if not now.has_targets:
            return Allowance(math.inf)
        return self.grant(step, now.demand, self.need(step, now))

    def limits(self, step: NextStep, now: Situation) -> Need:
        """What holds for any prompt."""
        full, bank = step.time(FULL_STEP), self.bank(step, now)
        # A new prompt waits for two steps in flight.
        longest = max(full, _PATIENCE * now.ttft / 2)
        # A step longer than a full one gains little, and the decodes ride along with each step.
        cap = min(full if bank < math.inf else longest, self._cost.safe(now.max_gap))
        cap = max(cap, SAME_COST * step.time(step.min_chunk))
        return Need(bank, cap, longest, bool(now.decoding))

    def need(self, step: NextStep, now: Situation) -> Need:
        """The limits, and what the waiting prompts ask within them."""
        demand = now.demand
        # Those who wait now will take half of the backlog, on average.
        most_owed = min(now.ttft, self.credit * max(self.latency, demand.prefill_time / 2))
        # Paying costs every decode its target, so the debt is paid seldom and in full.
        self._paying = self._debt > (0 if self._paying else most_owed)
        wanted, least = _worthwhile(step, demand)
        hurry = _HURRY * (now.ttft - least)
        hurried = demand.oldest_wait + demand.prefill_time >= hurry
        # Every decode pays a small step's fixed cost. Prompts wait as long in all, to share it.
        for_more = min(step.waste(wanted) * len(now.decoding), hurry)
        if wanted < step.efficient_chunk and max(demand.oldest_wait, now.arrival_gap) < for_more:
            least = math.inf
        easy = _EASY * step.plain + step.waste(step.min_chunk)
        at_ease = demand.tokens and not hurried and self._debt <= most_owed / 2
        return self.limits(step, now)._replace(
            least=least,
            enough=max(least, easy) if at_ease else math.inf,
            overdue=hurried and self._held >= _PATIENCE * now.ttft,
            paying=self._paying,
            late=demand.share >= 1,
        )

    def grant(self, step: NextStep, demand: Demand, need: Need) -> Allowance:
        if need.paying or need.late or not need.decoding:
            return Allowance(need.longest, step.min_chunk)
        seconds = need.cap if need.overdue else min(need.cap, need.bank, need.enough)
        if seconds < min(need.cap, need.least) or need.least == math.inf:
            return HOLD
        if seconds == need.cap:
            self._held = 0.0
        wanted, worthwhile = _worthwhile(step, demand)
        return Allowance(seconds, max(step.min_chunk, wanted * (seconds >= worthwhile)))

    def bank(self, step: NextStep, now: Situation) -> float:
        """The longest step that keeps every decode on time, of those that can be."""
        demand = now.demand
        at_risk = demand.oldest_wait + demand.prefill_time / now.prefill_share > AIM * now.ttft
        due = next_token_due(
            now.decoding,
            now.start,
            step.plain / step.tokens_each,
            catch_up=_PATIENCE * min(now.ttft, self.latency),
            # A client's own target must not cost anyone else a first token.
            own_targets=not at_risk,
            # Background work leaves something in the bank for the prompts to come.
            aim=TPOT_AIM if demand.tokens else AIM,
            repaid_by=now.short_output,
        )
        return self._cost.safe(due - now.start + now.in_flight) - now.in_flight

    def spent(self, seconds: float, prefill: float, withheld: float, held_back: bool) -> None:
        """Of a step's time, the waiting prompts got `prefill`, and were denied `withheld`."""
        if held_back and withheld >= prefill:
            self._held += seconds
        self.withheld += withheld
        self._debt = max(0.0, self._debt + withheld - (1 - FLOOR) * seconds)

    def prompt_finished(self) -> None:
        self._held = 0.0

    def caught_up_to(self, backlog: float) -> None:
        """No more can have been withheld than is left to do."""
        self.withheld = min(self.withheld, backlog)
        self._debt = min(self._debt, self.withheld)
        self._held *= backlog > 0

    def completed(self, latency: float) -> None:
        self._completed += 1
        self.latency += (latency - self.latency) / min(self._completed, HISTORY)
