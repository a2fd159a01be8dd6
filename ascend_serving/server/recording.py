"""Count each call's usage for its tenant, and write its lines in the request log."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any, NamedTuple

from starlette.datastructures import Headers
from starlette.types import Message, Scope, Send

from ascend_serving.config.api_keys import read_tenant_keys
from ascend_serving.config.request_log import VERSION, LogLine, Outcome, request_log_path
from ascend_serving.config.schema import MAX_NAME
from ascend_serving.engine.inputs.caller import Caller, ServiceTier
from ascend_serving.engine.launch.resolved import launch_of
from ascend_serving.engine.scheduling.translate import keys_of
from ascend_serving.scheduler.job import EVERYONE_ELSE
from ascend_serving.server import metrics, sequences
from ascend_serving.server.audience import Audience
from ascend_serving.server.keyed_hashes import prefix_hashes, session_hash
from ascend_serving.server.log_writer import LogWriter
from ascend_serving.server.sequences import Sequence
from ascend_serving.server.usage import Usage, as_reported, may_hold_usage

# Why a call was refused, where the scheduler did not say. Any other 4xx is "invalid".
_REFUSALS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "unauthorized",
    HTTPStatus.FORBIDDEN: "unauthorized",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limited",
    HTTPStatus.SERVICE_UNAVAILABLE: "unavailable",
}
_WITH_TOKENS = (Outcome.COMPLETED, Outcome.CANCELLED)
_current: ContextVar["_Call"] = ContextVar("recorded call")

sequences.install()


def identify(caller: Caller) -> None:
    """Say who sent the call being handled, as soon as that is known."""
    _current.get().identify(caller)


def turned_away(tenant: str, prompt_tokens: int) -> None:
    """Say what is known of a call that was refused after its prompts were read."""
    _current.get().turned_away(tenant, prompt_tokens)


def start_usage_of(tenants: Iterable[str]) -> None:
    """Prometheus sees no increase in a series' first sample, so these start at 0."""
    for tenant in tenants:
        for counter in (metrics.REQUESTS, *metrics.TOKENS.values()):
            for outcome in _WITH_TOKENS:
                counter.labels(tenant, outcome.value)
        metrics.REFUSALS.labels(tenant, _REFUSALS[HTTPStatus.TOO_MANY_REQUESTS])


class Recorder:
    def __init__(self, engine_client: Any, args: Any) -> None:
        self._client = engine_client
        self.reports_cached: bool = args.enable_prompt_tokens_details
        path = request_log_path()
        self.log = LogWriter(path) if path else None
        start_usage_of([EVERYONE_ELSE, *self.listed_tenants(), *read_tenant_keys().values()])

    def listed_tenants(self) -> Collection[str]:
        launch = launch_of(self._client.vllm_config)
        return launch.policy.tenants if launch and launch.policy else ()

    @contextmanager
    def watching(self, scope: Scope, send: Send, audience: Audience) -> Iterator[Send]:
        """Record the call that is handled within. It must be answered through the `Send` given."""
        call = _Call(self, scope, send, audience)
        call_token, start_token = _current.set(call), sequences.on_start.set(call.start)
        try:
            yield call.send
        except Exception:
            call.status = call.status or HTTPStatus.INTERNAL_SERVER_ERROR
            raise
        finally:
            _current.reset(call_token)
            sequences.on_start.reset(start_token)
            if self._client.errored:
                sequences.fail_all()
            call.close()


class _Choice(NamedTuple):
    sequence: Sequence
    number: int
    arrival: float
    fields: dict[str, Any]  # those of its line that are known from the start


class _Call:
    """It is recorded once it has been answered and its sequences have ended, in either order."""

    def __init__(self, recorder: Recorder, scope: Scope, send: Send, audience: Audience) -> None:
        self.status: int | None = None
        self._recorder, self._scope, self._send = recorder, scope, send
        self._asks_for_work = audience is Audience.TENANT and scope.get("method") == "POST"
        self._arrival = time.monotonic()
        self._caller = Caller()
        self._tenant: str | None = None
        self._choices: list[_Choice] = []
        self._running = 0
        self._any_ended = False
        self._answered = scope["type"] == "websocket"  # each of its requests stands alone
        self._usage_body = b""
        self._refused_tokens: int | None = None

    def identify(self, caller: Caller) -> None:
        self._caller, self._tenant = caller, caller.tenant

    def turned_away(self, tenant: str, prompt_tokens: int) -> None:
        self._tenant, self._refused_tokens = tenant, prompt_tokens

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
        elif self._choices and may_hold_usage(body := message.get("body", b"")):
            self._usage_body = bytes(body)
        await self._send(message)

    def start(self, request: Any, index: int) -> Sequence:
        keys = keys_of(request)
        self._tenant = self._caller.tenant_for(keys)
        fields: dict[str, Any] = {}
        if self._recorder.log:
            session = keys.session or self._caller.session
            # A prompt's choices start one after another.
            sibling = self._choices[-1].fields if index and self._choices else None
            fields = sibling or {
                "id": _printable(request.external_req_id),
                "session": session and session_hash(session),
                "priority": request.priority,
                "background": keys.background or self._caller.tier is ServiceTier.FLEX,
                "max_tokens": request.sampling_params and request.sampling_params.max_tokens,
                "hash_ids": prefix_hashes(request),
            }
        # A beam search's step or a tool's next turn arrives only after the one before.
        arrival = time.monotonic() if self._any_ended or self._answered else self._arrival
        self._choices.append(_Choice(sequence := Sequence(self._ended), index, arrival, fields))
        self._running += 1
        return sequence

    def _ended(self) -> None:
        self._running -= 1
        self._any_ended = True
        if self._answered and not self._running:
            self._record()

    def close(self) -> None:
        self._answered = True
        turned_away = self._asks_for_work and (self.status or 0) >= HTTPStatus.BAD_REQUEST
        if not self._running and (self._choices or turned_away):
            self._record()

    def _record(self) -> None:
        choices, self._choices = self._choices, []
        outcome, refusal = _ending(self.status, [choice.sequence for choice in choices])
        self._count(choices, outcome, refusal)
        if log := self._recorder.log:
            common: dict[str, Any] = {
                "log_version": VERSION,
                "tenant": _printable(self._tenant),
                "outcome": outcome,
                "status": self.status,
                "refusal": refusal,
            }
            for fields in [*map(_fields, choices)] or [self._fields_without_a_choice()]:
                log.write(
                    LogLine.model_construct(**common, **fields).model_dump_json().encode() + b"\n"
                )

    def _count(self, choices: list[_Choice], outcome: Outcome, refusal: str | None) -> None:
        # Only the operator makes keys and lists tenants, so clients cannot add label values.
        is_known = self._caller.by_key or self._tenant in self._recorder.listed_tenants()
        label = self._tenant if is_known else EVERYONE_ELSE
        metrics.REQUESTS.labels(label, outcome.value).inc()
        if refusal:
            metrics.REFUSALS.labels(label, refusal).inc()
        if outcome in _WITH_TOKENS:
            usage = _computed(choices)
            if outcome is Outcome.COMPLETED:
                usage = as_reported(self._usage_body, usage, self._recorder.reports_cached)
            for kind, tokens in usage._asdict().items():
                metrics.TOKENS[kind].labels(label, outcome.value).inc(tokens)

    def _fields_without_a_choice(self) -> dict[str, Any]:
        return {
            "timestamp": _unix_ms(self._arrival),
            "id": _printable(Headers(scope=self._scope).get("x-request-id")),
            "input_length": self._refused_tokens,
        }


def _ending(status: int | None, ended: list[Sequence]) -> tuple[Outcome, str | None]:
    """A call's choices end together: if one is refused or fails, so does the call."""
    status = status or HTTPStatus.OK
    reasons = {sequence.finish_reason for sequence in ended}
    if refusal := next((each.refusal for each in ended if each.refusal), None):
        return Outcome.REFUSED, refusal
    if status in _REFUSALS or HTTPStatus.BAD_REQUEST <= status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return Outcome.REFUSED, _REFUSALS.get(status, "invalid")
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or "error" in reasons:
        return Outcome.FAILED, None
    return Outcome.CANCELLED if "abort" in reasons else Outcome.COMPLETED, None


def _computed(choices: list[_Choice]) -> Usage:
    """A prompt counts once, however many choices it has, and only if it gave a token."""
    prompts = [c.sequence for c in choices if not c.number and c.sequence.first_token_at]
    return Usage(
        sum(sequence.prompt_tokens for sequence in prompts),
        sum(sequence.cached_tokens for sequence in prompts),
        sum(choice.sequence.output_tokens for choice in choices),
    )


def _fields(choice: _Choice) -> dict[str, Any]:
    sequence = choice.sequence
    first, gaps = sequence.first_token_at, sequence.output_tokens - 1
    return choice.fields | {
        "timestamp": _unix_ms(choice.arrival),
        "choice": choice.number,
        "input_length": sequence.prompt_tokens,
        "cached_tokens": sequence.cached_tokens,
        "output_length": sequence.output_tokens,
        "ttft_ms": first and _ms(first - choice.arrival),
        "tpot_ms": _ms((sequence.ended_at - first) / gaps) if first and gaps > 0 else None,
        "waited_for": sequence.waited_for,
    }


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)


def _unix_ms(monotonic: float) -> float:
    return _ms(time.time() - time.monotonic() + monotonic)


def _printable(name: str | None) -> str | None:
    """Clients choose these names, and must not be able to spoil a line."""
    return name and "".join(c if c.isprintable() else "\ufffd" for c in name[:MAX_NAME])
