"""The ids that clients give to images, audio and video are each tenant's own.

vLLM caches a media item under the id that came with it, so one tenant could otherwise ask about
another's picture, or replace it.
"""

import hashlib
import json
from contextvars import copy_context
from typing import Any

from ascend_serving.engine.compat import server as compat
from ascend_serving.server.call import key_holder


def install() -> None:
    compat.RESOLVE_MEDIA_ASYNC.wrap(_in_messages_async)
    compat.RESOLVE_MEDIA.wrap(_in_messages)
    compat.POOLING_THREADS.wrap(_within_the_call)
    compat.SERVE_TOKENS.wrap(_in_features)


def _within_the_call(make_async: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The threads of vLLM's `make_async` would not know the call."""
    in_thread = make_async(lambda run, /, *a, **k: run(function, *a, **k), *args, **kwargs)
    return lambda *a, **k: in_thread(copy_context().run, *a, **k)


def _own(ids_by_modality: Any) -> Any:
    if not ids_by_modality or (tenant := key_holder()) is None:
        return ids_by_modality

    def own(media_id: str) -> str:
        return hashlib.sha256(json.dumps([tenant, media_id]).encode()).hexdigest()

    return {
        modality: [None if media_id is None else own(media_id) for media_id in ids]
        for modality, ids in ids_by_modality.items()
    }


def _in_messages(original: Any, *args: Any, **kwargs: Any) -> Any:
    data, ids, *more = original(*args, **kwargs)
    return data, _own(ids), *more


async def _in_messages_async(original: Any, *args: Any, **kwargs: Any) -> Any:
    data, ids, *more = await original(*args, **kwargs)
    return data, _own(ids), *more


def _in_features(original: Any, serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if request.features:
        request.features.mm_hashes = _own(request.features.mm_hashes)
    return original(serving, request, *args, **kwargs)
