"""`/inference/v1/generate`, where vLLM loses choices when `n` is above 1."""

from collections.abc import AsyncIterator
from typing import Any

from vllm.entrypoints.serve.disagg.serving import ServingTokens
from vllm.outputs import CompletionOutput
from vllm.sampling_params import RequestOutputKind

from ascend_serving.engine.compat import seams


def install() -> None:
    seams.wrap(ServingTokens, "serve_tokens")(_gathering_choices)
    seams.wrap(ServingTokens, "serve_tokens_stream_generator")(_naming_every_choice)


def _gathering_choices(original: Any, serving: Any, request: Any, *args: Any, **more: Any) -> Any:
    """The route replies with the engine's last result, so that one must hold every choice."""
    if not request.stream:
        request.sampling_params.output_kind = RequestOutputKind.FINAL_ONLY
    return original(serving, request, *args, **more)


def _naming_every_choice(
    original: Any, serving: Any, request: Any, results: AsyncIterator[Any], *args: Any
) -> Any:
    """The stream takes the number of choices from its first result, and skips empty ones."""

    async def padded() -> AsyncIterator[Any]:
        first = await anext(results)
        absent = set(range(request.sampling_params.n)) - {each.index for each in first.outputs}
        first.outputs += [CompletionOutput(index, "", [], None, None) for index in absent]
        yield first
        async for result in results:
            yield result

    return original(serving, request, padded(), *args)
