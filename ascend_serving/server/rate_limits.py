"""A tenant's `tokens_per_minute`: reserve a call's tokens, then settle for what it really used."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, NamedTuple

from vllm.renderers.inputs.preprocess import extract_prompt_len
from vllm.sampling_params import RequestOutputKind

from ascend_serving.server.failures import Failure
from ascend_serving.server.token_buckets import MINUTE, TokenBuckets

# Tokens beyond the reservation are charged in lots of this size, to save a write for each.
_LOT = 64


class EngineRequest(NamedTuple):
    prompt: Any
    params: Any

    def prompt_tokens(self, model_config: Any) -> int:
        """0 for live audio or a plugin's plain text, whose length only a result shows."""
        is_rendered = isinstance(self.prompt, dict) and "type" in self.prompt
        return extract_prompt_len(model_config, self.prompt) if is_rendered else 0

    def most_output(self, model_config: Any) -> int:
        """vLLM turns an omitted `max_tokens` into the rest of the context. That is not reserved."""
        most = getattr(self.params, "max_tokens", None) or 0
        is_given = self.prompt_tokens(model_config) + most < model_config.max_model_len
        return most * getattr(self.params, "n", 1) * is_given


class Meter:
    """One call's account with its tenant's bucket."""

    def __init__(self, buckets: TokenBuckets, tenant: str, limit: float, model_config: Any) -> None:
        self._buckets, self._tenant, self._limit = buckets, tenant, limit
        self._model_config = model_config
        self._paid = self._used = 0.0
        self._running = 0

    def reserve(self, requests: Sequence[EngineRequest]) -> None:
        """A call that is larger than the limit waits for all of it, and the excess is a debt."""
        prompts = sum(request.prompt_tokens(self._model_config) for request in requests)
        outputs = sum(request.most_output(self._model_config) for request in requests)
        room = min(max(1, prompts + outputs), self._limit)
        tokens = max(room, prompts)
        if wait := self._buckets.charge(self._tenant, self._limit, tokens, needs_room=room):
            raise Failure(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"This tenant's tokens_per_minute is {self._limit:.0f}, and the request needs "
                f"{room:.0f} for its prompt and max_tokens. Retry in {_duration(wait)}.",
                {"Retry-After": str(math.ceil(wait)), "retry-after-ms": str(math.ceil(wait * 1e3))},
            )
        self._paid = tokens

    @contextmanager
    def counting(self, request: EngineRequest, new_prompt: bool) -> Iterator[Callable[[Any], None]]:
        """Yields what counts each of a request's results. A refused request costs nothing."""
        prompt = request.prompt_tokens(self._model_config) * new_prompt
        self._used += prompt
        outputs: Counter[int] = Counter()
        has_result = False

        def count(result: Any) -> None:
            nonlocal has_result
            if new_prompt and not (prompt or has_result):
                self._used += len(result.prompt_token_ids or ())
            has_result = True
            for choice in result.outputs if isinstance(result.outputs, list) else ():
                is_delta = request.params.output_kind is RequestOutputKind.DELTA
                new = len(choice.token_ids) - (0 if is_delta else outputs[choice.index])
                outputs[choice.index] += new
                self._used += new
            if self._used >= self._paid + _LOT:
                self._settle()

        self._running += 1
        try:
            yield count
        except Exception:
            self._used -= 0 if has_result else prompt
            raise
        finally:
            self._running -= 1
            if not self._running:
                self._settle()

    def _settle(self) -> None:
        self._buckets.charge(self._tenant, self._limit, self._used - self._paid)
        self._paid = self._used

    def headers(self) -> dict[str, str]:
        used = self._buckets.used(self._tenant, self._limit)
        return {
            "x-ratelimit-limit-tokens": f"{self._limit:.0f}",
            "x-ratelimit-remaining-tokens": str(max(0, math.floor(self._limit - used))),
            "x-ratelimit-reset-tokens": _duration(used * MINUTE / self._limit),
        }


def _duration(seconds: float) -> str:
    """As OpenAI writes it: 120ms, 1.5s or 6m0s."""
    minutes, milliseconds = divmod(math.ceil(seconds * 1000), 60_000)
    if minutes:
        return f"{minutes}m{milliseconds / 1000:g}s"
    return f"{milliseconds}ms" if 0 < milliseconds < 1000 else f"{milliseconds / 1000:g}s"
