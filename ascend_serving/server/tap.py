"""The one tap on vLLM's output processor, where every request is added and every token passes.

On the way in it stamps a request with its terms. On the way out it feeds the call's account.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from vllm import envs
from vllm.v1.engine import FinishReason

from ascend_serving.config.sources.api_keys import has_tenant_keys
from ascend_serving.config.sources.request_log import request_log_path
from ascend_serving.engine import protocol
from ascend_serving.engine.compat import recording as compat
from ascend_serving.engine.inputs.terms import cache_salt
from ascend_serving.engine.launch.resolved import keeps_tenants_apart, policy_of
from ascend_serving.server.accounting.keyed_hashes import prefix_hashes
from ascend_serving.server.call import Batch, Call, Choice, Prompt, current
from ascend_serving.server.failures import STOPPED, Failure, refused

_ENGINE_WAIT = 30.0


@dataclass
class Request:
    """What a route asked of the engine at once: a prompt's choices, or one beam's next token."""

    id: str
    call: Call
    prompt: Prompt
    batch: Batch
    beam: int | None = None
    engine_ids: list[str] = field(default_factory=list)


# By the call being handled and the route's own id, which a client may choose.
_expected: dict[tuple[Call | None, str], Request] = {}
# By the engine's id, each with vLLM's own state of it.
_running: dict[str, tuple[Request, Choice, Any]] = {}
_endings: set[asyncio.Task[None]] = set()


def install() -> None:
    compat.ADD_REQUEST.wrap(_add_request)
    compat.PROCESS_OUTPUTS.wrap(_process_outputs)
    compat.ABORT_REQUESTS.wrap(_abort_requests)


@contextmanager
def following(request: Request) -> Iterator[None]:
    if request.batch is request.call.batch:
        request.call.batch = Batch()
    _expected[key := (current.get(), request.id)] = request
    try:
        yield
    finally:
        _expected.pop(key, None)
        for engine_id in request.engine_ids:
            _running.pop(engine_id, None)


def _add_request(original: Any, processor: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    if ours := _expected.get((current.get(None), request.external_req_id)):
        _stamp(request, ours)
    elif has_tenant_keys():
        raise ValueError(
            "This request has no tenant. From one of the server's routes, send it with the "
            "engine client's generate() or encode()."
        )
    original(processor, request, *args, **kwargs)
    state = processor.request_states.get(request.request_id)
    # Each part of a streamed input is added under the same id.
    if ours and state and request.request_id not in _running:
        prompt = ours.prompt
        prompt.tokens = prompt.tokens or state.prompt_len
        if prompt.hash_ids is None and request_log_path():
            prompt.hash_ids = prefix_hashes(request)
        number = state.request_index if ours.beam is None else ours.beam
        _running[request.request_id] = ours, prompt.choices.setdefault(number, Choice()), state
        ours.engine_ids.append(request.request_id)


def _stamp(request: Any, ours: Request) -> None:
    terms = ours.prompt.terms
    if keeps_tenants_apart(ours.call.engine.vllm_config):
        request.cache_salt = cache_salt(terms.tenant, request.cache_salt)
    request.trace_headers = {
        **(request.trace_headers or {}),
        **protocol.terms_header(terms),
        **protocol.call_header(ours.batch.id, ours.batch.size),
    }


def _process_outputs(original: Any, processor: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(processor, outputs, *args, **kwargs)
    # These met a stop string, which the engine knows nothing of.
    result.reqs_to_abort[:] = _end_in_engine(result.reqs_to_abort, completed=True)
    now = time.monotonic()
    for output in outputs:
        if found := _running.get(output.request_id):
            _count(output, now, *found)
            if output.request_id not in processor.request_states:
                del _running[output.request_id]
                found[1].has_ended = output.finish_reason is not FinishReason.ABORT
    return result


def _count(output: Any, now: float, request: Request, choice: Choice, state: Any) -> None:
    call, prompt = request.call, request.prompt
    choice.waited_for = choice.waited_for or protocol.waited_for(output)
    if refusal := protocol.refusal_in(output):
        policy = policy_of(call.engine.vllm_config)
        assert policy
        call.fail(refused(refusal, request.batch.size, prompt.terms.tenant, policy))
    elif output.finish_reason is FinishReason.ABORT:
        call.is_aborted = True
        # An engine that has been told to stop aborts each new request. So does /pause.
        if not envs.VLLM_SERVER_DEV_MODE:
            call.fail(Failure(*STOPPED))
    elif output.new_token_ids or output.finish_reason in (FinishReason.STOP, FinishReason.LENGTH):
        before = prompt.computed + choice.tokens
        if request.beam is not None:
            prompt.computed = prompt.tokens
            choice.tokens += 1
        else:
            if not prompt.computed:
                prompt.cached = state.num_cached_tokens
            prompt.computed = prompt.tokens = state.prompt_len
            choice.tokens = state.detokenizer.num_output_tokens() if state.detokenizer else 0
        choice.first_token_at, choice.last_token_at = choice.first_token_at or now, now
        call.grew(prompt.computed + choice.tokens - before)


def _abort_requests(original: Any, processor: Any, *args: Any, **kwargs: Any) -> list[str]:
    aborted = original(processor, *args, **kwargs)
    left_to_vllm = _end_in_engine(aborted, completed=False)
    for engine_id in aborted:
        if found := _running.pop(engine_id, None):
            found[0].call.is_aborted = True
    return left_to_vllm


def _end_in_engine(engine_ids: list[str], completed: bool) -> list[str]:
    """End the requests that vLLM's abort would leave unscored or unbilled. Return the rest."""
    taken = {
        engine_id: request
        for engine_id in engine_ids
        if engine_id in _running
        and policy_of((request := _running[engine_id][0]).call.engine.vllm_config)
        and (completed or not (request.prompt.computed or request.call.is_free))
    }
    if taken:
        _endings.add(task := asyncio.create_task(_end(taken, completed)))
        task.add_done_callback(_endings.remove)
        for call in {request.call for request in taken.values() if not completed}:
            call.hold_for(task)
    return [engine_id for engine_id in engine_ids if engine_id not in taken]


async def _end(requests: dict[str, Request], completed: bool) -> None:
    engine = next(iter(requests.values())).call.engine
    ending = compat.call_every_engine(engine, protocol.END_REQUESTS, [*requests], completed)
    try:
        for computed in await compat.within(_ENGINE_WAIT, ending):
            for engine_id, tokens in computed.items():
                prompt = requests[engine_id].prompt
                prompt.computed = max(prompt.computed, min(tokens, prompt.tokens))
    except Exception:  # an engine that is stopping takes no such call, and a dead one nothing
        with suppress(Exception):
            await engine.engine_core.abort_requests_async([*requests])
