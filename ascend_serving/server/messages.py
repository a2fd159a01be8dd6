"""Anthropic's Messages API, where vLLM answers 500 to every exception and logs its traceback."""

from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

from ascend_serving.engine.compat import seams
from ascend_serving.server import calls
from ascend_serving.server.failures import Failure


def install() -> None:
    seams.wrap(AnthropicServingMessages, "create_messages")(_with_true_status)
    seams.wrap(AnthropicServingMessages, "count_tokens")(_with_true_status)
    seams.wrap(AnthropicServingMessages, "message_stream_converter")(_until_failure)


async def _with_true_status(original: Any, serving: Any, *args: Any, **kwargs: Any) -> Any:
    """A 500 for a prompt that is too long would have clients and routers try it again."""
    try:
        return await original(serving, *args, **kwargs)
    except Exception as error:
        reply = serving.create_error_response(error)
        if reply.error.code == HTTPStatus.INTERNAL_SERVER_ERROR and not isinstance(error, Failure):
            raise
        return reply


def _until_failure(original: Any, serving: Any, chunks: AsyncIterator[str]) -> Any:
    """vLLM's converter cannot read the chat stream's error chunk."""
    return original(serving, (chunk async for chunk in chunks if calls.failure() is None))
