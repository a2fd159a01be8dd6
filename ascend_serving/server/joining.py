"""Attach each engine request to its HTTP call, so that all are billed and fail together."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from vllm.renderers.inputs.preprocess import extract_prompt_len

from ascend_serving.engine.compat import server as compat
from ascend_serving.engine.inputs.terms import decide
from ascend_serving.engine.launch.resolved import policy_of
from ascend_serving.server import tap
from ascend_serving.server.call import Call, Choice, Prompt, current
from ascend_serving.server.failures import INTERNAL, Failure, as_failure, rejected_by_grammar


def install() -> None:
    compat.GENERATE.wrap(_generate)
    compat.ENCODE.wrap(_encode)
    compat.BEAM_SEARCH.wrap(_beam_search)
    compat.CHECK_QUEUE_LIMITS.wrap(_note_refusal)
    compat.GATHER_SAMPLES.wrap(_report_errors_at_once)


def _generate(
    original: Any,
    engine: Any,
    prompt: Any,
    sampling_params: Any,
    request_id: str,
    *args: Any,
    **more: Any,
) -> AsyncIterator[Any]:
    source = original(engine, prompt, sampling_params, request_id, *args, **more)
    return _join(source, prompt, sampling_params, request_id, more)


def _encode(
    original: Any,
    engine: Any,
    prompt: Any,
    pooling_params: Any,
    request_id: str,
    *args: Any,
    **more: Any,
) -> AsyncIterator[Any]:
    source = original(engine, prompt, pooling_params, request_id, *args, **more)
    return _join(source, prompt, pooling_params, request_id, more)


def _join(source: Any, given: Any, params: Any, request_id: str, more: dict[str, Any]) -> Any:
    """A route makes all of its generators before it reads one, so the first knows their number."""
    if (call := current.get(None)) is None:
        return source
    if call.is_socket or (call.is_settled and not call.has_left):  # then each request stands alone
        status = call.status or HTTPStatus.SWITCHING_PROTOCOLS
        call = Call(call.engine, call.buckets, call.on_settled, caller=call.caller, status=status)
    search_id, beam = compat.beam_step(request_id) if call.beam_searches else ("", None)
    prompt = call.beam_searches.get(search_id) or _add(call, request_id, given, params, more)
    call.batch.size += getattr(params, "n", 1)
    return _results(source, tap.Request(request_id, call, prompt, call.batch, beam), params)


def _add(call: Call, request_id: str, given: Any, params: Any, more: dict[str, Any]) -> Prompt:
    settings = policy_of(call.engine.vllm_config)
    is_rendered = isinstance(given, dict) and "type" in given
    prompt = Prompt(
        id=request_id,
        terms=decide(
            call.caller, settings, params, more.get("priority", 0), more.get("session_id")
        ),
        arrival=time.monotonic() if call.is_admitted else call.arrival,
        tokens=extract_prompt_len(call.engine.model_config, given) if is_rendered else 0,
        max_tokens=getattr(params, "max_tokens", None),
        width=getattr(params, "n", 1),
    )
    call.prompts.append(prompt)
    return prompt


async def _results(
    source: AsyncGenerator[Any, None], request: tap.Request, params: Any
) -> AsyncIterator[Any]:
    call = request.call
    if call.failure or call.is_settled:
        raise call.failure or asyncio.CancelledError
    with call.held(), tap.following(request):
        try:
            call.admit()
            async with aclosing(source):
                async for result in source:
                    if failure := call.failure or _failure_in(result, params):
                        raise call.fail(failure)
                    # With several choices, vLLM would report the hit of whichever came last.
                    result.num_cached_tokens = request.prompt.cached
                    yield result
        except Exception as error:
            raise call.fail(as_failure(error)) from None


def _failure_in(result: Any, params: Any) -> Failure | None:
    for choice in result.outputs if isinstance(result.outputs, list) else ():
        if choice.finish_reason == "error":
            # vLLM sends a token with an error only when the request's grammar has rejected it.
            by_grammar = choice.token_ids and params.structured_outputs
            return rejected_by_grammar(params) if by_grammar else Failure(*INTERNAL)
    return None


def _beam_search(
    original: Any, serving: Any, prompt: Any, request_id: str, params: Any, **more: Any
) -> AsyncIterator[Any]:
    """Each step sends the prompt again for each beam, but the client asked for one prompt."""
    call = current.get()
    request_id += f"-{len(call.prompts)}"  # vLLM gives all of a call's searches one id
    search = call.beam_searches[request_id] = _add(call, request_id, prompt, params, more)
    search.width = params.beam_width

    async def results() -> AsyncIterator[Any]:
        async for result in original(serving, prompt, request_id, params, **more):
            for beam in result.outputs:
                search.choices.setdefault(beam.index, Choice()).tokens = len(beam.token_ids)
            for unreturned in range(len(result.outputs), search.width):
                search.choices.pop(unreturned, None)
            yield result

    return results()


def _note_refusal(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Routes also ask before they make a request, and vLLM's own 503 has no `Retry-After`."""
    try:
        return original(*args, **kwargs)
    except Exception as error:
        if (call := current.get(None)) and not call.is_socket:
            call.fail(as_failure(error))
        raise


def _report_errors_at_once(
    original: Any, parent: Any, child: str, choice: Any, *args: Any, **kwargs: Any
) -> Any:
    """Unless it streams, vLLM keeps a failed sample back until the others have been computed."""
    choices, *more = original(parent, child, choice, *args, **kwargs)
    return choices or ([choice] if choice.finish_reason == "error" else []), *more
