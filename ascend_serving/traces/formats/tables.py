"""A trace with a row for each request, as people save it: CSV, JSON lines, or vLLM's own result."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ascend_serving.errors import counted
from ascend_serving.traces.formats.columns import (
    BadTrace,
    read_block_ids,
    read_counts,
    read_names,
    read_priorities,
    with_mean_answers,
)
from ascend_serving.traces.formats.times import read_seconds
from ascend_serving.traces.trace import PREFIX_BLOCK, Trace

_HEADER_WITHIN_LINES = 50
_SNIFFED = 2000
_BENCH_KEYS = {"start_times": "timestamp", "input_lens": "prompt", "output_lens": "output"}
_SPELLINGS = {
    "timestamp": "timestamp",
    "contexttokens": "prompt",
    "inputlength": "prompt",
    "requesttokens": "prompt",
    "responsetokens": "output",
    "generatedtokens": "output",
    "outputlength": "output",
    "hashids": "prefixes",
    "tenant": "tenant",
    "priority": "priority",
    "session": "session",
    "sessionid": "session",
}
_REQUIRED = ("timestamp", "prompt", "output")
_EXPECTED = (
    "A trace has the columns TIMESTAMP, ContextTokens and GeneratedTokens (CSV), or the keys "
    "timestamp, input_length and output_length (JSON lines)."
)


class _Table(NamedTuple):
    rows: pd.DataFrame  # indexed by line number
    usual_unit: str  # of its numeric timestamps
    marks_failures: bool = False  # by an answer of no tokens


def read_table(text: str, time_unit: str | None, warn: Callable[[str], None]) -> Trace:
    if not text.strip():
        raise BadTrace("it has no requests.")
    if not re.search(r'^[\s\[]*\{\s*"', text[:_SNIFFED], re.MULTILINE):
        rows, usual_unit, marks_failures = _read_csv(text)
    elif '"num_prompts"' in text[:_SNIFFED]:
        (rows, usual_unit, marks_failures), time_unit = _read_bench_result(text), "s"
    else:
        rows, usual_unit, marks_failures = _read_json_lines(text)
    rows = rows.dropna(how="all")
    if marks_failures and (empty := read_counts(rows["prompt"]) == 0).any():
        warn(f"left out {counted(empty.sum(), 'failed request')} with no prompt.")
        rows = rows[~empty]
    if rows.empty:
        raise BadTrace("it has no requests.")
    seconds = read_seconds(rows["timestamp"], usual_unit, time_unit, warn)
    return _to_trace(rows, seconds, marks_failures, warn)


def _read_bench_result(text: str) -> _Table:
    """What `vllm bench serve --save-result --save-detailed` writes."""
    try:
        result = json.loads(text)
        rows = pd.DataFrame({column: result[key] for key, column in _BENCH_KEYS.items()})
    except (ValueError, RecursionError, TypeError):
        raise BadTrace("it is not one whole result of `vllm bench serve`. Give one run.") from None
    except KeyError as key:
        raise BadTrace(f"this result has no {key}. Run it again with --save-detailed.") from None
    rows.index += 1
    # A request that could not even be sent has no time.
    return _Table(rows[rows["timestamp"] != 0] if len(rows) > 1 else rows, "s", True)


def _columns(names: Iterable[Any]) -> dict[Any, str]:
    found = {name: _SPELLINGS.get(re.sub("[^a-z]", "", str(name).lower())) for name in names}
    return {name: column for name, column in found.items() if column}


def _read_csv(text: str) -> _Table:
    source = io.StringIO(text)
    for number in range(1, _HEADER_WITHIN_LINES + 1):
        line = source.readline()
        for separator in ",;\t|":
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            columns = _columns(names)
            if set(_REQUIRED) <= set(columns.values()):
                if sum(name in columns for name in names) > len(set(columns.values())):
                    raise BadTrace(f"line {number} names a column twice. Remove one of them.")
                table = _read_rows(source, separator, len(names) + 1, number)
                table = table.rename(columns={names.index(n): c for n, c in columns.items()})
                header = " ".join(columns).lower()
                unit = "ms" if "length" in header else "s"  # Mooncake's names
                return _Table(table[list(columns.values())], unit, "response" in header)
    raise BadTrace(f"no header was found. {_EXPECTED}")


def _read_rows(source: io.StringIO, separator: str, width: int, header_line: int) -> pd.DataFrame:
    """`width` has one spare column, for a trailing separator."""
    table = pd.read_csv(
        source,
        sep=separator,
        names=list(range(width)),
        dtype=str,
        keep_default_na=False,  # NA may be a tenant's name
        na_values=[""],
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    if not isinstance(table.index, pd.RangeIndex):
        raise BadTrace(f"line {header_line + 1} has more fields than the header. Fix that row.")
    table.index += header_line + 1
    if len(spilled := table[width - 1].dropna()):
        raise BadTrace(
            f"line {spilled.index[0]} has more fields than the header. Quote any value that holds "
            f"{separator!r}."
        )
    return table


def _read_json_lines(text: str) -> _Table:
    if text.lstrip().startswith("["):
        raise BadTrace("this is one JSON array. Write one object a line, as `jq -c '.[]'` does.")
    rows = {}
    decoder = json.JSONDecoder(parse_float=str)  # the tenant 1.10 is not the tenant 1.1
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                rows[number] = decoder.decode(line)
            except (ValueError, RecursionError):
                rows[number] = None
            if not isinstance(rows[number], dict):
                raise BadTrace(f"line {number} is not one whole JSON object. {_EXPECTED}")
    table = pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)
    columns = _columns(table.columns)
    if not set(_REQUIRED) <= set(columns.values()) or len(set(columns.values())) < len(columns):
        raise BadTrace(f"its keys are {', '.join(table.columns[:10])}. {_EXPECTED}")
    return _Table(table[list(columns)].rename(columns=columns), "ms")


def _to_trace(
    rows: pd.DataFrame, seconds: Any, marks_failures: bool, warn: Callable[[str], None]
) -> Trace:
    order = np.argsort(seconds, kind="stable")
    # Production traces have a few empty prompts and answers, which no server would take.
    prompts, outputs = np.maximum(1, read_counts(rows["prompt"])), read_counts(rows["output"])
    outputs = np.maximum(outputs, not marks_failures)
    prefixes, block = None, PREFIX_BLOCK
    if "prefixes" in rows:
        cells = [read_block_ids(cell, line) for line, cell in rows["prefixes"].items()]
        prefixes = [cells[i] for i in order]
        block = _block_size(prompts, np.array(list(map(len, cells))), warn)
    readers = {"tenant": read_names, "session": read_names, "priority": read_priorities}
    labels = {
        name: read(rows[name])[order].tolist() for name, read in readers.items() if name in rows
    }
    outputs = with_mean_answers(outputs, outputs[outputs > 0], warn)
    return Trace(seconds[order], prompts[order], outputs[order], prefixes, block, labels)


def _block_size(prompts: Any, ids: Any, warn: Callable[[str], None]) -> int:
    """The tokens that one id stands for. A prompt of one or two blocks would fit many sizes."""
    if not (telling := ids > 2).any():
        return PREFIX_BLOCK
    prompts, ids = prompts[telling], ids[telling]
    sizes = [PREFIX_BLOCK, *(1 << np.arange(14)).tolist(), max(1, round(prompts.sum() / ids.sum()))]
    misfits = {size: np.mean(abs(prompts - ids * size) >= size) for size in sizes}
    if misfits[size := min(misfits, key=misfits.__getitem__)] > 0.1:
        size = max(1, min(PREFIX_BLOCK, int(np.quantile(prompts / (ids - 1), 0.1))))
        warn(
            f"no size of block makes hash_ids cover the prompts, so each id is taken for {size} "
            "tokens at the start of its prompt."
        )
    return size
