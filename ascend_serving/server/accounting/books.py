"""Enter each settled call in its tenant's usage counters, and in the request log."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict
from itertools import starmap
from typing import Any

from ascend_serving.config.schema import MAX_NAME
from ascend_serving.config.sources.request_log import (
    VERSION,
    LogLine,
    Outcome,
    Usage,
    request_log_path,
)
from ascend_serving.engine.launch.resolved import policy_of
from ascend_serving.scheduler.job import EVERYONE_ELSE
from ascend_serving.server.accounting import metrics
from ascend_serving.server.accounting.keyed_hashes import session_hash
from ascend_serving.server.accounting.log_writer import LogWriter
from ascend_serving.server.call import Call, Choice, Prompt

_ANSWERS_KEPT = 500


class Books:
    def __init__(self, vllm_config: Any, key_holders: Iterable[str]) -> None:
        self._config = vllm_config
        # For `profile` to check its fit against.
        self.answers: deque[dict[str, Any]] = deque(maxlen=_ANSWERS_KEPT)
        self.log = LogWriter(path) if (path := request_log_path()) else None
        policy = policy_of(vllm_config)
        metrics.start_usage_of([EVERYONE_ELSE, *(policy.tenants if policy else ()), *key_holders])

    def enter(self, call: Call) -> None:
        outcome, refusal = call.ending
        if not (call.prompts or (call.asks_for_work and outcome is not Outcome.COMPLETED)):
            return
        policy = policy_of(self._config)
        # Only the operator makes keys and lists tenants, so clients cannot add label values.
        is_known = call.caller.by_key or (policy and call.tenant in policy.tenants)
        label = call.tenant if is_known else EVERYONE_ELSE
        metrics.REQUESTS.labels(label, outcome.value).inc()
        if refusal:
            metrics.REFUSALS.labels(label, refusal).inc()
        else:
            for kind, tokens in asdict(call.usage).items():
                metrics.TOKENS[kind].labels(label, outcome.value).inc(tokens)
        if outcome is Outcome.COMPLETED:
            answers = ((prompt, choice) for prompt, _, choice, _ in call.lines() if choice.tokens)
            self.answers.extend(starmap(_times, answers))
        if self.log is None:
            return
        common: dict[str, Any] = {
            "log_version": VERSION,
            "tenant": _printable(call.tenant),
            "status": call.status,
            "outcome": outcome,
            "refusal": refusal,
        }
        sign = 1 if policy and policy.higher_first else -1
        lines: list[dict[str, Any]] = [
            _fields(prompt, choice, sign) | {"choice": number, "usage": usage}
            for prompt, number, choice, usage in call.lines()
        ]
        for fields in lines or [{"timestamp": _unix_ms(call.arrival), "id": _printable(call.id)}]:
            line = LogLine.model_construct(**common | fields)
            self.log.write(line.model_dump_json().encode() + b"\n")


def _times(prompt: Prompt, choice: Choice) -> dict[str, Any]:
    first, gaps = choice.first_token_at, choice.tokens - 1
    return {
        "arrival": prompt.arrival,
        **asdict(Usage(prompt.tokens, prompt.cached, choice.tokens)),
        "ttft": first and first - prompt.arrival,
        "tpot": (choice.last_token_at - first) / gaps if first and gaps > 0 else None,
    }


def _fields(prompt: Prompt, choice: Choice, priority_sign: int) -> dict[str, Any]:
    terms, times = prompt.terms, _times(prompt, choice)
    return {
        "timestamp": _unix_ms(prompt.arrival),
        "id": _printable(prompt.id),
        "session": terms.session and session_hash(terms.session),
        "priority": priority_sign * terms.urgency,
        "background": terms.background,
        "input_length": prompt.tokens,
        "cached_tokens": prompt.cached,
        "output_length": choice.tokens,
        "max_tokens": prompt.max_tokens,
        "ttft_ms": times["ttft"] and _ms(times["ttft"]),
        "tpot_ms": times["tpot"] and _ms(times["tpot"]),
        "waited_for": choice.waited_for,
        "hash_ids": prompt.hash_ids or [],
    }


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)


def _unix_ms(monotonic: float) -> float:
    return _ms(time.time() - time.monotonic() + monotonic)


def _printable(name: str | None) -> str | None:
    """Clients choose these names, and must not be able to spoil a line."""
    return name and "".join(c if c.isprintable() else "\ufffd" for c in name[:MAX_NAME])
