"""How long the next step may take: what the decodes have in the bank, and what prefill is owed."""

import math
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass

from ..cost.model import FULL_STEP, CostModel, Work
from ..cost.sizes import SIZES
from ..job import Job
from ..order.lateness import Demand
from .slack import next_token_due

# A new request must wait for the steps in flight, so none takes more than this part of the TTFT.
_MAX_STEP_OF_TTFT = 0.125
# It may always take this many times its fixed cost, or a hopeless TTFT would waste the device.
_OVERHEADS_PER_STEP = 12
# Prompts wait for a better step, or for a decode to catch up, for at most this part of the TTFT.
_HOLD_OF_TTFT = 0.25
# A first token that is expected later than this part of the TTFT is at risk.
_AT_RISK = 0.85
# With a loose TTFT, a decode is forgiven all the same when it is this many steps behind.
_CATCH_UP_STEPS = 24
# No more of an answer than this is counted on before it is written.
_MAX_LEAST_OUTPUT = 64
# A step is efficient if its tokens cost at most this many times what they would in a full one.
_EFFICIENT = 1.15
# Waiting prompts earn this part of the prefill that an engine with no target would give them.
PREFILL_FLOOR = 0.87
# What they have earned is spent once it reaches this part of a request's mean latency.
_MAX_DEBT_OF_LATENCY = 0.35
_LATENCY_MEMORY = 50  # requests
# A smaller piece of a prompt is not worth leaving the decode graph and reading its context.
_MIN_CHUNK = 16


@dataclass(frozen=True, slots=True)
class Allowance:
    seconds: float  # the step's predicted time stays under this
    least_tokens: int = 0  # but it takes this much prefill in any case


HOLD = Allowance(0.0)


@dataclass(frozen=True, slots=True)
class Situation:
    """The next step, before any prefill. The targets are the tightest of those who are present."""

    decoding: Collection[Job]
    decodes: Work
    start: float
    in_flight: float  # the predicted time of the steps before it
    demand: Demand
    prefill_share: float
    least_output: int
    arrival_gap: float  # between the last two requests: after a lull, no other is expected soon
    ttft: float
    max_gap: float


class Budget:
    def __init__(self, cost: CostModel, step_tokens: int, min_chunk: int) -> None:
        self.withheld = 0.0  # prefill time given up for the decodes' sake, and not yet made up
        self._cost = cost
        self._step_tokens = step_tokens
        self._min_chunk = max(min_chunk, _MIN_CHUNK)
        self._debt = 0.0  # the part of that which the floor promised
        self._held = 0.0  # how long they have been held since one last finished
        self._latency, self._completed = 1.0, 1

    def allow(self, now: Situation) -> Allowance:
        if now.ttft == math.inf and all(job.target.tpot == math.inf for job in now.decoding):
            return Allowance(math.inf)
        decodes, efficient = now.decodes, self.efficient_chunk(now.decodes)
        bears_overhead = self._time(decodes, 0) + self._cost.overhead * _OVERHEADS_PER_STEP
        long_enough = max(bears_overhead, self._time(decodes, efficient))
        longest = max(long_enough, now.ttft * _MAX_STEP_OF_TTFT)
        full = self._time(decodes, FULL_STEP)
        if now.demand.share >= 1:  # the bound on waiting wins over every other target
            return Allowance(max(longest, full), self._min_chunk)
        if not now.decoding:
            return Allowance(longest, self._min_chunk)

        if (bank := self._bank(now)) < math.inf:
            # A longer step would gain little, and the decodes ride along with each one.
            longest = min(longest, max(long_enough, full))
        shortest = self._time(decodes, self._min_chunk)
        cap = max(shortest, min(longest, self._cost.safe(now.max_gap)))
        seconds = cap if self._held >= _HOLD_OF_TTFT * now.ttft else min(cap, bank)
        wanted = int(min(efficient, now.demand.tokens))
        worthwhile = self._time(decodes, wanted) + wanted * now.demand.attention_per_token
        # Those who wait now will take half of the backlog, on average.
        latency = max(self._latency, now.demand.prefill_time / 2)
        if self._debt > min(now.ttft, _MAX_DEBT_OF_LATENCY * latency):
            seconds = longest  # the decodes miss either way, so pay in efficient steps
        elif seconds < min(cap, worthwhile) or self._waits_for_more(now, efficient):
            return HOLD
        if seconds >= cap:
            self._held = 0.0
        return Allowance(seconds, max(self._min_chunk, wanted * (seconds >= worthwhile)))

    def _bank(self, now: Situation) -> float:
        step, demand = self._cost.predict(now.decodes), now.demand
        # A client's own target must not cost anyone else a first token.
        longest_wait = demand.oldest_wait + demand.prefill_time / now.prefill_share
        due = next_token_due(
            now.decoding,
            now.start,
            step,
            catch_up_steps=min(_CATCH_UP_STEPS, _HOLD_OF_TTFT * now.ttft / step) if step else 0,
            least_output=min(now.least_output, _MAX_LEAST_OUTPUT),
            own_targets=longest_wait <= _AT_RISK * now.ttft,
        )
        return self._cost.safe(due - now.start + now.in_flight) - now.in_flight

    def _waits_for_more(self, now: Situation, efficient: int) -> bool:
        """Every decode pays a small step's fixed cost. Prompts wait as long in all, to share it."""
        if (tokens := int(now.demand.tokens)) >= efficient:
            return False
        waste = self._added(now.decodes, tokens) - tokens * self._per_token(now.decodes)
        patience = min(waste * len(now.decoding), _HOLD_OF_TTFT * now.ttft)
        return max(now.demand.oldest_wait, now.arrival_gap) < patience

    def efficient_chunk(self, decodes: Work) -> int:
        """The least prefill that makes an efficient step."""
        limit, plain = _EFFICIENT * self._per_token(decodes), self._time(decodes, 0)
        least, full = decodes.tokens + self._min_chunk, self._full_chunk(decodes)
        for size in SIZES[bisect_left(SIZES, least) :]:
            tokens = size - decodes.tokens
            if tokens >= full or self._time(decodes, tokens) - plain <= limit * tokens:
                return tokens
        return self._min_chunk

    def cheap_chunk(self, decodes: Work) -> int:
        """An efficient chunk, or more if it rides for free while the weights are read."""
        cost = self._cost
        busy = cost.overhead + cost.decode_time(decodes.tokens, decodes.context)
        per_token = cost.prefill_time(0, 1)
        free = (self._time(decodes, 0) - busy) / per_token if per_token else 0
        return max(self.efficient_chunk(decodes), int(free))

    def _full_chunk(self, decodes: Work) -> int:
        seen = self._cost.trusted_tokens // 2
        return max(1, min(self._step_tokens - decodes.tokens, seen, FULL_STEP))

    def _per_token(self, decodes: Work) -> float:
        full = self._full_chunk(decodes)
        return self._added(decodes, full) / full

    def _added(self, decodes: Work, tokens: int) -> float:
        return self._time(decodes, tokens) - self._time(decodes, 0)

    def _time(self, decodes: Work, tokens: int) -> float:
        return self._cost.predict(decodes.with_chunk(0, tokens)) if decodes.tokens + tokens else 0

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
        self._latency += (latency - self._latency) / min(self._completed, _LATENCY_MEMORY)
