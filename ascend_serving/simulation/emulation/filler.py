"""What the emulated model writes: one sentence over and over, or what a grammar asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

from ascend_serving.simulation.emulation.grammar import example

_SENTENCE = " This answer is filler from an emulated model."
_UNLIKELY = -20.0  # the log-probability of every token but the one written


@dataclass
class Answer:
    prompt: Sequence[int]
    prompt_tokens: int
    params: Any
    written: int = 0
    script: list[int] | None = None  # what it means to write before it ends


class Filler:
    def __init__(self, model_config: Any, reasoning: Any) -> None:
        self._tokenizer = cached_tokenizer_from_config(model_config)
        self._vocabulary = model_config.get_vocab_size()
        self._words = self._encode(_SENTENCE) or [self._vocabulary // 2]
        self._closers = [token for mark in '"]},' for token in self._encode(mark)]
        self._reasoning = reasoning if reasoning and reasoning.enabled else None
        self._random = Random(0)

    def write(self, answer: Answer, count: int) -> list[int]:
        tokens = self.ahead(answer, count)
        answer.written += count
        return tokens

    def ahead(self, answer: Answer, count: int) -> list[int]:
        return [self._token(answer, answer.written + offset) for offset in range(count)]

    def write_within(self, answer: Answer, bitmask: Any) -> list[int]:
        """The script's next token. If the grammar forbids it, one that leads towards the end."""
        allowed = np.flatnonzero(np.unpackbits(bitmask.view(np.uint8), bitorder="little"))
        allowed = allowed[allowed < self._vocabulary]
        if answer.script is None:  # vLLM applies no grammar while the model reasons.
            answer.script = self._script(answer, may_reason=self._words[0] in allowed)
        [token] = self.write(answer, 1)
        if len(allowed) and token not in allowed:
            ends = [end for end in (answer.params.eos_token_id, *self._closers) if end in allowed]
            # The lower ids are the shorter tokens.
            token = int(self._random.choice([*ends * 64, *allowed[:64]]))
            answer.script.insert(answer.written - 1, token)
        return [token]

    def _token(self, answer: Answer, position: int) -> int:
        params = answer.params
        if params.allowed_token_ids:
            return params.allowed_token_ids[position % len(params.allowed_token_ids)]
        if params.eos_token_id is not None:  # It is None under `ignore_eos`.
            if answer.script is None:
                answer.script = self._script(answer)
            if position < len(answer.script):
                return answer.script[position]
            if position >= params.min_tokens:
                return params.eos_token_id
        return self._words[position % len(self._words)]

    def _script(self, answer: Answer, may_reason: bool = True) -> list[int]:
        """The same for the same prompt and seed, on any rank and after any preemption."""
        params = answer.params
        random = Random(f"{answer.prompt_tokens} {list(answer.prompt[-256:])} {params.seed}")
        text = example(params.structured_outputs, random) if params.structured_outputs else ""
        sentences = min(5 + int(random.lognormvariate(2.3, 0.8)), 100)  # A few answers are long.
        script = self._encode(text) or self._words * sentences
        if not (self._reasoning and may_reason):
            return script
        start = self._reasoning.reasoning_start_token_ids
        end = self._reasoning.reasoning_end_token_ids
        tail = set(answer.prompt[-len(start + end) - 2 :])  # A template may open or close it.
        if tail.issuperset(end):
            return script
        thought = self._words * random.randint(2, 10)
        return [*([] if tail.issuperset(start) else start), *thought, *end, *script]

    def _encode(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text, add_special_tokens=False) if self._tokenizer else []
        return [token for token in tokens if token < self._vocabulary]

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
