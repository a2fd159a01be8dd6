"""Cached images, audio and video are each tenant's own.

vLLM caches an item under the id that came with it, so one tenant could otherwise ask about
another's picture, or replace it. One with no id goes by its content, and a hit shows in the time.
"""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from ascend_serving.engine.compat import server as compat
from ascend_serving.engine.inputs.terms import cache_salt
from ascend_serving.engine.launch.resolved import keeps_tenants_apart
from ascend_serving.server.call import current, key_holder

_submit = ThreadPoolExecutor.submit


def install() -> None:
    compat.RESOLVE_MEDIA_ASYNC.wrap(_in_messages_async)
    compat.RESOLVE_MEDIA.wrap(_in_messages)
    compat.MEDIA_HASHES.wrap(_by_content)
    ThreadPoolExecutor.submit = _within_the_call  # type: ignore[method-assign]
    compat.SERVE_TOKENS.wrap(_in_features)


def _within_the_call(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """vLLM reads media in several pools of threads, which would not know the call."""
    return _submit(pool, copy_context().run, function, *args, **kwargs)


def _own(ids_by_modality: Any) -> Any:
    if not ids_by_modality or (tenant := key_holder()) is None:
        return ids_by_modality
    return {
        modality: [None if media_id is None else cache_salt(tenant, media_id) for media_id in ids]
        for modality, ids in ids_by_modality.items()
    }


def _in_messages(original: Any, *args: Any, **kwargs: Any) -> Any:
    data, ids, *more = original(*args, **kwargs)
    return data, _own(ids), *more


async def _in_messages_async(original: Any, *args: Any, **kwargs: Any) -> Any:
    data, ids, *more = await original(*args, **kwargs)
    return data, _own(ids), *more


def _by_content(original: Any, *args: Any, **kwargs: Any) -> Any:
    hashes, call = original(*args, **kwargs), current.get(None)
    return _own(hashes) if call and keeps_tenants_apart(call.engine.vllm_config) else hashes


def _in_features(original: Any, serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if request.features:
        request.features.mm_hashes = _own(request.features.mm_hashes)
    return original(serving, request, *args, **kwargs)
