"""The ids that clients give to images, audio and video are each tenant's own.

vLLM caches a media item under the id that came with it, so one tenant could otherwise ask about
another's picture, or replace it.
"""

import hashlib
import json
from contextvars import copy_context
from typing import Any

from vllm.entrypoints.chat_utils import AsyncMultiModalItemTracker, MultiModalItemTracker
from vllm.entrypoints.pooling.base import serving as pooling
from vllm.entrypoints.serve.disagg.serving import ServingTokens

from ascend_serving.engine.compat import seams
from ascend_serving.engine.inputs import caller


def install() -> None:
    seams.wrap(AsyncMultiModalItemTracker, "resolve_items")(_in_messages_async)
    seams.wrap(MultiModalItemTracker, "resolve_items")(_in_messages)
    seams.wrap(pooling, "make_async")(_keeping_the_caller)
    seams.wrap(ServingTokens, "serve_tokens")(_in_features)


def _own(ids_by_modality: Any) -> Any:
    if not ids_by_modality or (tenant := caller.key_holder()) is None:
        return ids_by_modality

    def own(media_id: str) -> str:
        return hashlib.sha256(json.dumps([tenant, media_id]).encode()).hexdigest()

    return {
        modality: [None if media_id is None else own(media_id) for media_id in ids]
        for modality, ids in ids_by_modality.items()
    }


def _in_messages(original: Any, tracker: Any) -> Any:
    data, ids = original(tracker)
    return data, _own(ids)


async def _in_messages_async(original: Any, tracker: Any) -> Any:
    data, ids = await original(tracker)
    return data, _own(ids)


def _keeping_the_caller(original: Any, function: Any, executor: Any) -> Any:
    """The pooling routes read their messages in a thread, which would not know the caller."""
    in_thread = original(lambda context, *args: context.run(function, *args), executor)
    return lambda *args: in_thread(copy_context(), *args)


def _in_features(original: Any, serving: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if request.features:
        request.features.mm_hashes = _own(request.features.mm_hashes)
    return original(serving, request, *args, **kwargs)
