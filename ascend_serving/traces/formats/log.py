"""A server's request log as a trace. The log may be in several files, and any may be cut off.

It is read line by line into columns, so a line takes about 100 bytes however long its prompt was.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from ascend_serving.config.sources.request_log import HASH_BLOCK, VERSION, LogLine, Outcome
from ascend_serving.errors import counted
from ascend_serving.traces.formats.columns import MAX_TOKENS, BadTrace, with_mean_answers
from ascend_serving.traces.prefixes import PrefixWriter
from ascend_serving.traces.trace import Trace

MAX_LINES = 20_000_000
# No server would have taken these, however much room it had.
_OWN_FAULTS = ("invalid", "unauthorized", "rate_limited", "never_fits", "too_many_choices")
_LABELS = ("tenant", "session", "priority", "background")
_COLUMNS = {"at": "d", "key": "q", "prompt": "i", "output": "i", "most": "i", "seconds": "f"}


class _Versioned(BaseModel):
    log_version: int


def is_log(head: bytearray) -> bool:
    return b'"log_version"' in head


def read_log(texts: Iterable[bytes], warn: Callable[[str], None]) -> Trace:
    numbers = {name: array(kind) for name, kind in _COLUMNS.items()}
    codes: dict[tuple[Any, ...], int] = {}  # each distinct set of labels is stored once
    labelled, completed, prefixes = array("i"), array("b"), PrefixWriter()
    for line in _wanted(parse_log(texts, warn), warn):
        if len(labelled) == MAX_LINES:
            raise BadTrace(f"it has over {MAX_LINES:,} requests. Give fewer of its files.")
        is_whole = line.outcome is Outcome.COMPLETED
        took = (line.ttft_ms or 0) + (line.tpot_ms or 0) * max(0, line.output_length - 1)
        row = (
            line.timestamp, hash((line.id, line.choice)), line.input_length,
            max(line.output_length, is_whole), min(max(1, line.max_tokens or 1), MAX_TOKENS),
            took / 1000,
        )  # fmt: skip
        for column, value in zip(numbers.values(), row, strict=True):
            column.append(value)  # type: ignore[arg-type]
        key = line.tenant, line.session, line.priority, line.background
        labelled.append(codes.setdefault(key, len(codes)))
        completed.append(is_whole)
        prefixes.add(line.hash_ids)
    at, key_of, prompts, outputs, most, seconds = map(np.asarray, numbers.values())
    # While it is rotated, a log may hold a line twice, in two files.
    order = np.lexsort((key_of, at))
    is_new = np.append(True, (np.diff(at[order]) != 0) | (np.diff(key_of[order]) != 0))
    order = np.sort(order[is_new])
    order = order[np.argsort(at[order], kind="stable")]
    known = outputs[np.asarray(completed, bool)]
    labels: dict[str, Any] = {
        name: np.array(values, object)[np.asarray(labelled)[order]].tolist()
        for name, values in zip(_LABELS, zip(*codes, strict=True), strict=True)
        if any(values)
    }
    return Trace(
        (at[order] - at[order[0]]) / 1000,
        prompts[order].astype(np.int64),
        with_mean_answers(outputs[order], known, warn, most[order]),
        prefixes.in_order(order),
        HASH_BLOCK,
        labels | ({"seconds": seconds[order]} if seconds.any() else {}),
    )


def parse_log(texts: Iterable[bytes], warn: Callable[[str], None]) -> Iterator[LogLine]:
    whole = broken = 0
    for text in filter(None, (text.strip(b"\0\xef\xbb\xbf \t\r\n") for text in texts)):
        try:
            line = LogLine.model_validate_json(text)
        except ValidationError:
            broken += 1
            _require_known_version(text)
            continue
        if line.log_version != VERSION:
            _require_known_version(text)
        whole += 1
        yield line
    if not whole:
        raise BadTrace(
            "no line of it is a whole line of the request log. Give the file as the server wrote "
            "it, with one JSON object a line."
        )
    if broken:
        warn(f"left out {counted(broken, 'line')}, cut off or not of the request log.")


def _require_known_version(text: bytes) -> None:
    try:
        version = _Versioned.model_validate_json(text).log_version
    except ValidationError:
        return
    if version != VERSION:
        raise BadTrace(
            f"this request log has version {version}, and this ascend-serving reads {VERSION}. "
            "Use the ascend-serving that wrote it."
        )


def _wanted(lines: Iterable[LogLine], warn: Callable[[str], None]) -> Iterator[LogLine]:
    """The work that clients asked for, including what the server had no room for."""
    left_out, taken = Counter[str](), 0
    for line in lines:
        if line.input_length and line.refusal not in _OWN_FAULTS:
            taken += 1
            yield line
        else:
            left_out[line.refusal or line.outcome.value] += 1
    causes = ", ".join(f"{count} {cause}" for cause, count in left_out.most_common())
    if not taken:
        raise BadTrace(f"it has no request that the server took{causes and f' ({causes})'}.")
    if left_out:
        warn(f"left out what the server did not take: {causes}.")
