"""The tokens that a call is counted for: those of the `usage` that its client got."""

import re
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

_USAGE_KEY = re.compile(rb'"usage": ?\{')


class Usage(NamedTuple):
    prompt: int
    cached: int
    output: int


class _Details(BaseModel):
    cached_tokens: int | None = None


class _Counts(BaseModel):
    prompt_tokens: int
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Answer(BaseModel):
    usage: _Counts


def may_hold_usage(body: bytes) -> bool:
    return _USAGE_KEY.search(body) is not None


def as_reported(body: bytes, computed: Usage, reports_cached: bool) -> Usage:
    """`body` is a whole answer, or a stream's last chunk that may hold a usage.

    With several prompts, beam search or scoring, vLLM reports other counts than it computed. An
    answer with no usage in OpenAI's form has a single prompt, or was told nothing.
    """
    *_, last = (b"", *filter(may_hold_usage, body.splitlines()))
    try:
        counts = _Answer.model_validate_json(last.removeprefix(b"data:")).usage
    except ValidationError:
        return computed
    cached = (counts.prompt_tokens_details or _Details()).cached_tokens
    if cached is None:
        cached = 0 if reports_cached else min(computed.cached, counts.prompt_tokens)
    return Usage(counts.prompt_tokens, cached, counts.completion_tokens or 0)
