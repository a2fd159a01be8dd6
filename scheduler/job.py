"""What the policy knows of a request."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Target:
    """Latency targets in seconds. Infinity means that there is none."""

    ttft: float = math.inf
    tpot: float = math.inf  # the mean gap between a request's tokens
    max_ttft: float = math.inf  # the longest wait for a request that has missed `ttft`
    attainment: float = 0.9  # the share that should meet it. Only plans and reports read this


NO_TARGET = Target()
EVERYONE_ELSE = "*"
TYPICAL_OUTPUT = 256  # tokens, where nothing better is known
# Beside requests that have a target, one that has none is priced as if it had this.
_STAND_IN = Target(ttft=30.0, max_ttft=300.0)
BACKGROUND = -math.inf  # the urgency of work that uses only what all others leave
Payer = tuple[str, float]  # a tenant's jobs of one urgency


@dataclass(slots=True, eq=False)
class Job:
    """A request has tokens, and some are computed. Counts include the steps in flight."""

    id: str
    arrival: float
    # Its prompt and its output so far, all of which must be computed before the next token.
    prefill: int
    # None where the client set no limit.
    max_tokens: int | None
    target: Target = NO_TARGET
    lora: int | None = None
    tenant: str = EVERYONE_ELSE
    urgency: float = 0  # higher goes first
    # The jobs of one API call, one for each prompt and sample, queue or are refused together.
    call: str | None = None
    call_size: int = 1
    remote: bool = False  # another node has computed its prompt
    fetch_by: float = math.inf  # later, that node may have given its blocks to another request
    warm_up: bool = False  # the engine's own work, which no account counts

    # The engine's adapter keeps these up to date.
    computed: int = 0
    generated: int = 0
    cached: int = 0  # the tokens that it would start from, while it is not admitted
    history: int = 0  # its leading tokens that an earlier prompt had too, cached or not
    # A hybrid model caches its state only where a chunk ends. Others share this many tokens.
    shared_prefix: int = 0
    first_token_at: float | None = None

    # The policy keeps these.
    fallback: Target = NO_TARGET  # its tenant's, for when a tighter one of its own is lost
    ttfts: tuple[float, ...] = (_STAND_IN.ttft,)  # its own, and then its tenant's if looser
    tpots: tuple[float, ...] = ()  # its tenant's, and then its own if tighter
    max_ttft: float = _STAND_IN.max_ttft
    deadline: float = math.inf  # a later first token misses every target
    admitted: bool = False  # it holds memory
    loads: bool | None = None  # whether a connector would load its KV in the background, once asked
    on_host: int = 0  # the leading tokens that it can load from host memory
    recomputes: bool = False  # rather than load them, since that is quicker
    held: float = 0.0  # the seconds for which its session was kept out; they add to `max_ttft`
    promoted: bool = False  # it waited too long at its own urgency, and is never displaced

    @property
    def background(self) -> bool:
        return self.urgency == BACKGROUND

    @property
    def position(self) -> int:
        """Where its next chunk starts."""
        return self.computed or self.cached

    @property
    def remaining(self) -> int:
        return self.prefill - (self.computed or self.cached)

    @property
    def to_compute(self) -> int:
        """What is remaining, less what it is yet to fetch from another node or the host."""
        if self.admitted or not (self.remote or self.on_host):
            return self.remaining
        if self.remote:
            return self.remaining if self.generated else 1
        return self.prefill - max(self.cached, self.on_host)

    @property
    def computes_from(self) -> int:
        """Its position, once it has fetched what it can."""
        return self.prefill - self.to_compute

    @property
    def bound(self) -> float:
        """The time by which it must have its first token."""
        return self.arrival + self.held + self.max_ttft

    @property
    def ending(self) -> bool:
        """Its last token is in flight, so it has no part in the next step."""
        return self.generated == self.max_tokens

    def follow(self, tenants: Target) -> None:
        """Take its tenant's target, wherever it asks for nothing else. Background work has none."""
        own, old = self.target, self.fallback
        self.fallback = new = NO_TARGET if self.background else tenants
        self.target = Target(
            new.ttft if own.ttft == old.ttft or self.background else own.ttft,
            new.tpot if own.tpot == old.tpot or self.background else own.tpot,
        )
        ttft, tpot = max(self.target.ttft, new.ttft), max(self.target.tpot, new.tpot)
        self.deadline = self.arrival + ttft
        self.ttfts = _finite(self.target.ttft, ttft) or (_STAND_IN.ttft,)
        self.tpots = _finite(tpot, self.target.tpot)
        self.max_ttft = max(new.max_ttft if new != NO_TARGET else _STAND_IN.max_ttft, self.ttfts[0])


def _finite(*limits: float) -> tuple[float, ...]:
    return tuple(limit for limit in dict.fromkeys(limits) if limit < math.inf)
