"""Enter each settled call in its tenant's usage counters, and in the request log."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict
from itertools import starmap
from typing import Any

from ascend_serving.config.sources.request_log import (
    MAX_MS,
    VERSION,
    LoggedTarget,
    LogLine,
    Outcome,
    Usage,
    printable,
    request_log_path,
)
from ascend_serving.engine.inputs.terms import decide
from ascend_serving.engine.launch.resolved import policy_of
from ascend_serving.engine.protocol import Terms
from ascend_serving.scheduler.job import EVERYONE_ELSE
from ascend_serving.scheduler.settings import Settings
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
            "model": self._config.model_config.served_model_name,
            "scheduler": "ascend" if policy else "vllm",
            "tenant": call.tenant and printable(call.tenant),
            "unlisted": bool(policy) and not is_known,
            "status": call.status,
            "outcome": outcome,
            "refusal": refusal,
        }
        lines = list(call.lines())
        if not lines:  # it ended before its prompt was read
            terms = decide(call.caller, policy, None)
            lines = [(Prompt(call.id or "", terms, call.arrival, 0, None, 1), 0, Choice(), Usage())]
        fields: dict[str, Any]
        for prompt, number, choice, usage in lines:
            fields = common | _fields(prompt, choice, policy) | {"choice": number, "usage": usage}
            if not call.prompts:
                fields["input_length"] = None
            if outcome is Outcome.CANCELLED and not choice.has_ended:
                fields["cancelled_after_ms"] = _ms(time.monotonic() - prompt.arrival)
            line = LogLine.model_construct(**fields)
            self.log.write(line.model_dump_json().encode() + b"\n")


def _times(prompt: Prompt, choice: Choice) -> dict[str, Any]:
    first, gaps = choice.first_token_at, choice.tokens - 1
    return {
        "arrival": prompt.arrival,
        **asdict(Usage(prompt.tokens, prompt.cached, choice.tokens)),
        "ttft": first and first - prompt.arrival,
        "tpot": (choice.last_token_at - first) / gaps if first and gaps > 0 else None,
    }


def _fields(prompt: Prompt, choice: Choice, policy: Settings | None) -> dict[str, Any]:
    terms, times = prompt.terms, _times(prompt, choice)
    return {
        "timestamp": _unix_ms(prompt.arrival),
        "id": printable(prompt.id) or None,
        "session": terms.session and session_hash(terms.session),
        "priority": terms.urgency if policy and policy.higher_first else -terms.urgency,
        "background": terms.background,
        "target": _target(terms, policy) if policy and not terms.background else None,
        "input_length": prompt.tokens,
        "cached_tokens": prompt.cached,
        "output_length": choice.tokens,
        "max_tokens": prompt.max_tokens,
        "ttft_ms": times["ttft"] and _ms(times["ttft"]),
        "tpot_ms": times["tpot"] and _ms(times["tpot"]),
        "waited_for": choice.waited_for,
        "hash_ids": prompt.hash_ids or [],
    }


def _target(terms: Terms, policy: Settings) -> LoggedTarget | None:
    tenants = policy.target_of(terms.tenant or EVERYONE_ELSE)
    limits = terms.ttft_ms or _ms(tenants.ttft), terms.tpot_ms or _ms(tenants.tpot)
    # A client may ask for any number, and one out of range would make its line unreadable.
    ttft, tpot = (ms if ms < MAX_MS else None for ms in limits)
    return LoggedTarget(ttft, tpot, tenants.attainment) if ttft or tpot else None


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)


def _unix_ms(monotonic: float) -> float:
    return _ms(time.time() - time.monotonic() + monotonic)
