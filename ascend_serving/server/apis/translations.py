"""Anthropic's and Cohere's chat APIs, which vLLM translates to and from OpenAI's.

Both routes log a traceback for every exception, and vLLM 0.23 answers 500 to all of them.
"""

from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

from ascend_serving.engine.compat import server as compat
from ascend_serving.server.call import current
from ascend_serving.server.failures import Failure


def install() -> None:
    for route in (compat.CREATE_MESSAGES, compat.COUNT_TOKENS, compat.CREATE_COHERE_CHAT):
        route.wrap(_with_true_status)
    for converter in (compat.STREAM_MESSAGES, compat.STREAM_COHERE_CHAT):
        converter.wrap(_until_failure)


async def _with_true_status(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A 500 for a prompt that is too long would have clients and routers try it again."""
    try:
        return await original(*args, **kwargs)
    except Exception as error:
        reply = compat.ERROR_RESPONSE.get()(error)
        if reply.error.code == HTTPStatus.INTERNAL_SERVER_ERROR and not isinstance(error, Failure):
            raise
        return reply


def _until_failure(
    original: Any, serving: Any, chunks: AsyncIterator[Any], *args: Any, **kwargs: Any
) -> Any:
    """The converters take the chat stream's error chunk for a fault of their own."""
    sound = (chunk async for chunk in chunks if current.get().failure is None)
    return original(serving, sound, *args, **kwargs)
