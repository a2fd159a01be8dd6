"""One HTTP call and its usage. The middleware makes it, `tap` counts its tokens, and it ends once.

The rate limit, the usage counters and the request log all read `Call.usage`.
"""

import asyncio
import math
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from ascend_serving.config.sources.request_log import Outcome, Usage
from ascend_serving.engine.inputs.terms import Caller
from ascend_serving.engine.launch.resolved import policy_of
from ascend_serving.engine.protocol import Terms
from ascend_serving.scheduler.job import EVERYONE_ELSE
from ascend_serving.server.failures import Failure, refusal_for
from ascend_serving.server.limits.rate import Meter
from ascend_serving.server.limits.token_buckets import TokenBuckets

# Tokens beyond the reservation are charged in lots of this size, to save a write for each.
_LOT = 64


@dataclass
class Choice:
    """Its times are on the monotonic clock."""

    tokens: int = 0
    first_token_at: float | None = None
    last_token_at: float = 0
    waited_for: str | None = None
    has_ended: bool = False


@dataclass
class Prompt:
    id: str
    terms: Terms
    arrival: float
    tokens: int  # 0 for live audio, until the engine has it
    max_tokens: int | None
    width: int  # the choices or beams that it asks for
    computed: int = 0
    cached: int = 0
    hash_ids: list[int] | None = None
    choices: dict[int, Choice] = field(default_factory=dict)


@dataclass
class Batch:
    """Engine requests that queue together: each prompt's choices, or a step of a beam search."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    size: int = 0


@dataclass(eq=False)
class Call:
    engine: Any
    buckets: TokenBuckets
    on_settled: Callable[["Call"], None]
    id: str | None = None  # the client's own
    asks_for_work: bool = True
    is_socket: bool = False
    caller: Caller = field(default_factory=Caller)
    arrival: float = field(default_factory=time.monotonic)
    prompts: list[Prompt] = field(default_factory=list)
    beam_searches: dict[str, Prompt] = field(default_factory=dict)
    batch: Batch = field(default_factory=Batch)  # that the next request joins
    status: int | None = None  # None if the client left before there was one
    failure: Failure | None = None
    has_left: bool = False
    is_aborted: bool = False
    is_admitted: bool = False
    is_settled: bool = False
    meter: Meter | None = None  # if its tenant has a rate limit
    _holds: int = 0
    _unpaid: int = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """The call is settled when the last hold ends. Its reply has one, and so has each task."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            if not (self._holds or self.is_settled):
                self.is_settled = True
                self._pay()
                self.on_settled(self)

    def hold_for(self, task: asyncio.Task[Any]) -> None:
        def release(_: object) -> None:
            self.is_aborted |= task.cancelled()
            hold.close()

        hold = ExitStack()
        hold.enter_context(self.held())
        task.add_done_callback(release)

    def admit(self) -> None:
        """Reserve tokens for the prompts so far. A tool's later turns are never refused."""
        if self.is_admitted:
            return
        self.is_admitted = True
        policy, name = policy_of(self.engine.vllm_config), self.tenant or EVERYONE_ELSE
        if policy and (limit := policy.tenant(name).tokens_per_minute) < math.inf:
            context = self.engine.model_config.max_model_len
            # vLLM turns an omitted `max_tokens` into the rest of the context. That is not reserved.
            outputs = sum(
                prompt.max_tokens * prompt.width
                for prompt in self.prompts
                if prompt.max_tokens and prompt.tokens + prompt.max_tokens < context
            )
            self.meter = Meter(self.buckets, name, limit, self.prompts[0].terms.background)
            self.meter.reserve(sum(prompt.tokens for prompt in self.prompts), outputs)

    def grew(self, tokens: int) -> None:
        self._unpaid += tokens
        if self.meter and self._unpaid >= max(_LOT, len(self.prompts)):
            self._unpaid = 0
            self.meter.pay(max(self.meter.paid, self.usage.total))

    def answer(self, status: int) -> None:
        if self.status is None and not self.has_left:
            self.status = status

    def leave(self) -> None:
        self.has_left = self.status is None

    def fail(self, failure: Failure) -> Failure:
        """If any part fails, the whole call does. The first failure is the one that is told."""
        if self.failure is None:
            self.failure = failure
            self.answer(failure.status_code)
            self._pay()  # the client may retry before the other parts have stopped
        return self.failure

    def _pay(self) -> None:
        if self.meter:
            self.meter.pay(self.usage.total)

    @property
    def tenant(self) -> str | None:
        return self.prompts[0].terms.tenant if self.prompts else self.caller.tenant

    @property
    def is_free(self) -> bool:
        """Its client got an error status, and so not one token."""
        return (self.status or HTTPStatus.OK) >= HTTPStatus.BAD_REQUEST

    def lines(self) -> Iterator[tuple[Prompt, int, Choice, Usage]]:
        """Each choice with its part of the usage. A prompt counts once, with its first choice."""
        for prompt in self.prompts:
            own = prompt.computed, prompt.cached
            for number, choice in (prompt.choices or {0: Choice()}).items():
                usage = Usage() if self.is_free else Usage(*own, choice.tokens)
                yield prompt, number, choice, usage
                own = 0, 0

    @property
    def usage(self) -> Usage:
        return sum((usage for *_, usage in self.lines()), Usage())

    @property
    def ending(self) -> tuple[Outcome, str | None]:
        """With the reason, if it was refused."""
        if not self.has_left and (self.failure or self.is_free):
            refusal = self.failure.refusal if self.failure else refusal_for(self.status or 0)
            is_refused = refusal and not self.usage.total
            return (Outcome.REFUSED, refusal) if is_refused else (Outcome.FAILED, None)
        return Outcome.CANCELLED if self.has_left or self.is_aborted else Outcome.COMPLETED, None


current: ContextVar[Call] = ContextVar("call")


def key_holder() -> str | None:
    """The tenant whose API key came with the call being handled, if a tenant's did."""
    call = current.get(None)
    return call.caller.tenant if call and call.caller.by_key else None
