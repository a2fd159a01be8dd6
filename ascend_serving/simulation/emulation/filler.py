"""What the emulated model writes: one sentence over and over, within what a request allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

_SENTENCE = " This answer is filler from an emulated model."
# Where a request sets no limit of its own, its answer would otherwise fill the context.
_UNLIMITED_ANSWER_TOKENS = 256
_UNLIKELY = -20.0  # the log-probability of every token but the one written


@dataclass
class Answer:
    prompt: Sequence[int]
    prompt_tokens: int
    params: Any
    written: int = 0


class Filler:
    def __init__(self, model_config: Any) -> None:
        tokenizer = cached_tokenizer_from_config(model_config)
        self._vocabulary = model_config.get_vocab_size()
        words = tokenizer.encode(_SENTENCE, add_special_tokens=False) if tokenizer else []
        self._words = [word for word in words if word < self._vocabulary] or [self._vocabulary // 2]
        self._model_config = model_config
        self._random = Random(0)

    def write(self, answer: Answer, count: int) -> list[int]:
        tokens = self.ahead(answer, count)
        answer.written += count
        return tokens

    def ahead(self, answer: Answer, count: int) -> list[int]:
        return [self._token(answer, answer.written + offset) for offset in range(count)]

    def write_within(self, answer: Answer, bitmask: Any) -> list[int]:
        """One token that the grammar allows. The lower ids are the shorter tokens, which end it."""
        allowed = np.flatnonzero(np.unpackbits(bitmask.view(np.uint8), bitorder="little"))
        allowed = allowed[allowed < self._vocabulary]
        if len(allowed) in (0, self._vocabulary):
            return self.write(answer, 1)
        answer.written += 1
        if answer.params.eos_token_id in allowed:
            return [answer.params.eos_token_id]
        return [int(self._random.choice(allowed[:64]))]

    def _token(self, answer: Answer, position: int) -> int:
        params = answer.params
        if params.allowed_token_ids:
            return params.allowed_token_ids[position % len(params.allowed_token_ids)]
        unlimited = answer.prompt_tokens + params.max_tokens >= self._model_config.max_model_len
        long_enough = position + 1 >= max(_UNLIMITED_ANSWER_TOKENS, params.min_tokens + 1)
        if unlimited and long_enough and params.eos_token_id is not None:
            return params.eos_token_id
        return self._words[position % len(self._words)]

    def logprobs(self, answers: list[Answer], sampled: list[list[int]]) -> Any:
        asked = [n for answer in answers if (n := answer.params.num_logprobs) is not None]
        if not asked:
            return None
        tokens = [token for tokens in sampled for token in tokens]
        starts = np.cumsum([0, *map(len, sampled)]).tolist()
        return LogprobsLists(*self._certain(tokens, -1 if -1 in asked else max(asked)), starts)

    def prompt_logprobs(self, answer: Answer) -> Any:
        columns = self._certain(answer.prompt[1:], answer.params.prompt_logprobs)
        return LogprobsTensors(*map(torch.from_numpy, columns))

    def _certain(self, tokens: Sequence[int], top: int) -> tuple[Any, Any, Any]:
        """Ids, log-probabilities and ranks: each token itself, then the `top` likeliest."""
        offsets = np.array([0, *range(self._vocabulary if top == -1 else top)])
        ids = (np.array(tokens, dtype=np.int64)[:, None] + offsets) % self._vocabulary
        logprobs = np.tile(np.where(offsets, _UNLIKELY, 0).astype(np.float32), (len(tokens), 1))
        return ids, logprobs, np.ones(len(tokens), dtype=np.int64)
