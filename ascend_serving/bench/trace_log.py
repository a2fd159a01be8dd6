"""A server's request log as a trace. The log may be in several files, and any may be cut off."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from ascend_serving.bench.trace import Trace
from ascend_serving.bench.trace_columns import BadTrace
from ascend_serving.config.request_log import HASH_BLOCK, VERSION, LogLine, Outcome

# No server would have taken these, however much room it had.
_OWN_FAULTS = ("invalid", "unauthorized", "rate_limited", "never_fits", "too_many_choices")
_LABELS = ("tenant", "session", "priority", "background")


class _Versioned(BaseModel):
    log_version: int


def is_log(text: str) -> bool:
    return '"log_version"' in text


def read_log(lines: Iterable[str], warn: Callable[[str], None]) -> Trace:
    requests = _wanted(_parse(lines, warn), warn)
    arrivals = np.array([line.timestamp for line in requests])
    labels: dict[str, list[Any]] = {
        name: values for name in _LABELS if any(values := [getattr(r, name) for r in requests])
    }
    return Trace(
        (arrivals - arrivals[0]) / 1000,
        np.array([line.input_length for line in requests], np.int64),
        np.maximum(1, np.array(_outputs(requests, warn), np.int64)),
        [line.hash_ids for line in requests],
        HASH_BLOCK,
        labels,
    )


def _parse(lines: Iterable[str], warn: Callable[[str], None]) -> list[LogLine]:
    # While it is rotated, a log may hold a line twice, in two files.
    parsed: dict[tuple[Any, ...], LogLine] = {}
    broken = 0
    for text in filter(None, (line.strip("\0\ufeff \t\r") for line in lines)):
        try:
            line = LogLine.model_validate_json(text)
        except ValidationError:
            broken += 1
            _require_known_version(text)
            continue
        if line.log_version != VERSION:
            _require_known_version(text)
        parsed[line.timestamp, line.id or "", line.choice] = line
    if not parsed:
        raise BadTrace(
            "no line of it is a whole line of the request log. Give the file as the server wrote "
            "it, with one JSON object a line."
        )
    if broken:
        warn(f"left out {_count(broken, 'line')}, cut off or not of the request log.")
    return [parsed[key] for key in sorted(parsed)]


def _require_known_version(text: str) -> None:
    try:
        version = _Versioned.model_validate_json(text).log_version
    except ValidationError:
        return
    if version != VERSION:
        raise BadTrace(
            f"this request log has version {version}, and this ascend-serving reads {VERSION}. "
            "Use the ascend-serving that wrote it."
        )


def _wanted(lines: list[LogLine], warn: Callable[[str], None]) -> list[LogLine]:
    """The work that clients asked for, including what the server had no room for."""
    requests: list[LogLine] = []
    left_out: Counter[str] = Counter()
    for line in lines:
        if line.input_length and line.refusal not in _OWN_FAULTS:
            requests.append(line)
        else:
            left_out[line.refusal or line.outcome.value] += 1
    causes = ", ".join(f"{count} {cause}" for cause, count in left_out.most_common())
    if not requests:
        raise BadTrace(f"it has no request that the server took{causes and f' ({causes})'}.")
    if left_out:
        warn(f"left out what the server did not take: {causes}.")
    return requests


def _outputs(requests: list[LogLine], warn: Callable[[str], None]) -> list[int]:
    """A request that never started is given the mean answer, within its own `max_tokens`."""
    completed = [line.output_length for line in requests if line.outcome is Outcome.COMPLETED]
    usual = max(1, round(statistics.fmean(completed or [1])))
    unknown = [r.outcome is not Outcome.COMPLETED and not r.output_length for r in requests]
    if any(unknown):
        warn(
            f"{_count(sum(unknown), 'request')} ended before a first token, so the answer's "
            f"length is taken as the mean, {usual} tokens."
        )
    return [
        min(usual, line.max_tokens or 1) if guessed else line.output_length
        for line, guessed in zip(requests, unknown, strict=True)
    ]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
