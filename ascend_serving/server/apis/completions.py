"""Faults of vLLM's `/v1/completions` and `/inference/v1/generate`."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from vllm.outputs import CompletionOutput
from vllm.sampling_params import RequestOutputKind

from ascend_serving.engine.compat import server as compat
from ascend_serving.server.call import current


def install() -> None:
    compat.CREATE_COMPLETION.wrap(_with_every_hit)
    if compat.FAILS_ON_NULL_MAX_TOKENS:
        compat.CREATE_COMPLETION.wrap(_null_is_the_default)
    if compat.TOKEN_ROUTE_LOSES_CHOICES:
        compat.SERVE_TOKENS.wrap(_gathering_choices)
    if compat.TOKEN_STREAM_LOSES_CHOICES:
        compat.STREAM_TOKENS.wrap(_naming_every_choice)


async def _with_every_hit(original: Any, serving: Any, *args: Any, **more: Any) -> Any:
    """Of several prompts, vLLM reports the cached tokens of only one."""
    reply, call = await original(serving, *args, **more), current.get()
    if not serving.enable_prompt_tokens_details or len(call.prompts) < 2:
        return reply

    async def mended() -> AsyncIterator[str]:
        async with aclosing(reply):
            async for event in reply:
                if '"choices":[],' in event:  # the last chunk, which has the whole usage
                    chunk = json.loads(event.removeprefix("data: "))
                    chunk["usage"]["prompt_tokens_details"] = {
                        "cached_tokens": call.usage.cached_tokens
                    }
                    yield f"data: {json.dumps(chunk)}\n\n"
                else:
                    yield event

    if usage := getattr(reply, "usage", None):
        usage.prompt_tokens_details = compat.PROMPT_DETAILS.get()(
            cached_tokens=call.usage.cached_tokens
        )
    return mended() if isinstance(reply, AsyncIterator) else reply


def _null_is_the_default(original: Any, serving: Any, request: Any, *args: Any, **more: Any) -> Any:
    """Given `max_tokens: null`, vLLM writes a whole context and then answers 500."""
    if request.max_tokens is None:
        request.max_tokens = type(request).model_fields["max_tokens"].default
    return original(serving, request, *args, **more)


def _gathering_choices(original: Any, serving: Any, request: Any, *args: Any, **more: Any) -> Any:
    """The route replies with the engine's last result, so that one must hold every choice."""
    if not request.stream:
        request.sampling_params.output_kind = RequestOutputKind.FINAL_ONLY
    return original(serving, request, *args, **more)


def _naming_every_choice(
    original: Any, serving: Any, request: Any, results: AsyncIterator[Any], *args: Any, **more: Any
) -> Any:
    """The stream takes the number of choices from its first result, and skips empty ones."""

    async def padded() -> AsyncIterator[Any]:
        first = await anext(results)
        absent = set(range(request.sampling_params.n)) - {each.index for each in first.outputs}
        first.outputs += [CompletionOutput(index, "", [], None, None) for index in absent]
        yield first
        async for result in results:
            yield result

    return original(serving, request, padded(), *args, **more)
