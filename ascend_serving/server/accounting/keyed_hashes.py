"""Hashes that show which requests share a prefix or a session, and nothing of its text."""

import hashlib
import multiprocessing
from array import array
from collections import defaultdict
from typing import Any

from ascend_serving.config.sources.request_log import HASH_BLOCK

# Python draws this secret when the server starts, and hands it to each API process. It is never
# written down, so a reader of the log cannot test a guess at a prompt.
_KEY = hashlib.blake2b(multiprocessing.current_process().authkey, person=b"request log").digest()
_ID_BYTES = 6  # so that tools that read JSON's numbers as doubles keep them exact


def _hasher(first: object) -> "hashlib.blake2b":
    return hashlib.blake2b(ascii(first).encode(), key=_KEY, digest_size=_ID_BYTES)


def session_hash(session: str) -> str:
    return _hasher(session).hexdigest()


def prefix_hashes(request: Any) -> list[int]:
    """One id for each whole block of the prompt. Equal ids mean that vLLM could share the KV."""
    if request.prompt_embeds is not None:
        return []
    tokens = array("q", request.prompt_token_ids)
    media = defaultdict(list)
    for feature in request.mm_features or ():  # all images have the same placeholder tokens
        media[feature.mm_position.offset // HASH_BLOCK].append(feature.identifier)
    hasher = _hasher((request.cache_salt, request.lora_request and request.lora_request.lora_name))
    ids = []
    for block in range(len(tokens) // HASH_BLOCK):
        hasher.update(tokens[block * HASH_BLOCK : (block + 1) * HASH_BLOCK])
        if block in media:
            hasher.update(ascii(media[block]).encode())
        ids.append(int.from_bytes(hasher.digest(), "big"))
    return ids
