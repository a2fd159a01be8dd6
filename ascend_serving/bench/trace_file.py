"""Read a trace: Azure's CSV or Mooncake's JSON lines, as people really save them."""

import csv
import io
import json
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ascend_serving.bench.trace import Trace
from ascend_serving.config.schema import MAX_NAME
from ascend_serving.errors import UserError

MAX_BYTES = 2 << 30
MAX_TOKENS = 10_000_000
_HEADER_WITHIN_LINES = 50
_SNIFFED = 2000
_SPELLINGS = {
    "timestamp": "timestamp",
    "contexttokens": "prompt",
    "inputlength": "prompt",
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


class _BadTrace(Exception):
    pass


def read_trace(path: Path) -> Trace:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _BadTrace(f"it is over {MAX_BYTES >> 30} GiB. Cut it to the part that you need.")
        text = path.read_text(encoding="utf-8-sig")
        is_json = re.search(r'^[\s\[]*\{\s*"', text[:_SNIFFED], re.MULTILINE)
        return _to_trace(*(_read_json_lines(text) if is_json else _read_csv(text)))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as CSV or JSONL in UTF-8.") from None
    except (_BadTrace, pd.errors.ParserError, csv.Error) as error:
        raise UserError(f"{path}: {str(error).strip()}") from None


def _columns(names: Iterable[Any]) -> dict[Any, str]:
    found = {name: _SPELLINGS.get(re.sub("[^a-z]", "", str(name).lower())) for name in names}
    return {name: column for name, column in found.items() if column}


def _read_csv(text: str) -> tuple[pd.DataFrame, float]:
    """The table, indexed by line number, and the seconds in one unit of a numeric timestamp."""
    source = io.StringIO(text)
    for number in range(1, _HEADER_WITHIN_LINES + 1):
        line = source.readline()
        for separator in ",;\t|":
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            columns = _columns(names)
            if set(_REQUIRED) <= set(columns.values()):
                if sum(name in columns for name in names) > len(set(columns.values())):
                    raise _BadTrace(f"line {number} names a column twice. Remove one of them.")
                with warnings.catch_warnings():
                    warnings.simplefilter("error", pd.errors.ParserWarning)
                    table = _read_rows(source, separator, len(names) + 1, number)
                table = table.rename(columns={names.index(n): c for n, c in columns.items()})
                mooncake = any("length" in name.lower() for name in columns)
                return table[list(columns.values())], 0.001 if mooncake else 1.0
    raise _BadTrace(f"no header was found. {_EXPECTED}")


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
        raise _BadTrace(f"line {header_line + 1} has more fields than the header. Fix that row.")
    table.index += header_line + 1
    if len(spilled := table[width - 1].dropna()):
        raise _BadTrace(
            f"line {spilled.index[0]} has more fields than the header. Quote any value that holds "
            f"{separator!r}."
        )
    return table


def _read_json_lines(text: str) -> tuple[pd.DataFrame, float]:
    if text.lstrip().startswith("["):
        raise _BadTrace("this is one JSON array. Write one object a line, as `jq -c '.[]'` does.")
    rows = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                rows[number] = json.loads(line)
            except (ValueError, RecursionError):
                rows[number] = None
            if not isinstance(rows[number], dict):
                raise _BadTrace(f"line {number} is not one whole JSON object. {_EXPECTED}")
    table = pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)
    columns = _columns(table.columns)
    if not set(_REQUIRED) <= set(columns.values()) or len(set(columns.values())) < len(columns):
        raise _BadTrace(f"its keys are {', '.join(table.columns[:10])}. {_EXPECTED}")
    return table[list(columns)].rename(columns=columns), 0.001


def _to_trace(table: pd.DataFrame, unit: float) -> Trace:
    table = table.dropna(how="all")
    if table.empty:
        raise _BadTrace("it has no requests.")
    seconds = _seconds(table["timestamp"], unit)
    order = np.argsort(seconds, kind="stable")
    prefixes = None
    if "prefixes" in table:
        cells = [_block_ids(cell, line) for line, cell in table["prefixes"].items()]
        prefixes = [cells[i] for i in order]
    readers = {"tenant": _names, "session": _names, "priority": _priorities}
    labels = {
        name: read(table[name])[order].tolist() for name, read in readers.items() if name in table
    }
    return Trace(
        seconds[order] - seconds.min(),
        _counts(table["prompt"])[order],
        _counts(table["output"])[order],
        prefixes,
        labels=labels,
    )


def _require(valid: Any, column: "pd.Series[Any]", wanted: str) -> None:
    if not valid.all():
        line = column.index[~np.asarray(valid)][0]
        value = column[line]
        shown = "missing" if pd.isna(value) is True else repr(str(value)[:40])
        raise _BadTrace(f"line {line}: the {column.name} value is {shown}. {wanted}")


def _counts(column: "pd.Series[Any]") -> Any:
    text = column.astype(str).str.strip()
    numbers = pd.to_numeric(text.where(~text.str.contains(".", regex=False)), errors="coerce")
    if (odd := numbers.isna()).any():
        # 4,808 and 4808.0 are plain. 4.808 may be either, and is left to be refused.
        plain = text[odd].str.replace(r"[.,]0{1,2}$|[,'_\s\u00a0\u202f](?=\d{3}\b)", "", regex=True)
        numbers[odd] = pd.to_numeric(plain.where(plain.str.isdigit()), errors="coerce")
    wanted = f"Write a whole number of tokens up to {MAX_TOKENS}, with no dots."
    _require(numbers.between(0, MAX_TOKENS), column, wanted)
    # Production traces have a few empty prompts and answers, which no server would take.
    return np.maximum(1, numbers.to_numpy(np.int64))


def _names(column: "pd.Series[Any]") -> Any:
    text = column.fillna("").astype(str).str.replace("\u00a0", " ").str.strip()
    _require(text.str.len() <= MAX_NAME, column, f"Keep it to {MAX_NAME} characters.")
    return np.where(text == "", None, text.to_numpy(object))  # type: ignore[call-overload]


def _priorities(column: "pd.Series[Any]") -> Any:
    text = column.fillna("").astype(str).str.strip().str.replace("\u2212", "-")
    text = text.replace("", "0").str.replace(r"[.,]0{1,2}$", "", regex=True)
    _require(text.str.fullmatch(r"[-+]?[0-9]{1,18}"), column, "Write a whole number.")
    return text.astype(np.int64).to_numpy()


def _seconds(column: "pd.Series[Any]", unit: float) -> Any:
    text = column.astype(str).str.strip()
    if re.fullmatch(r"[-+\d.,eE]+", str(text.iloc[0])) and str(text.iloc[0]).count(".") < 2:
        numbers = pd.to_numeric(text, errors="coerce")
        _require(np.isfinite(numbers), column, "Write a plain number, with a dot for decimals.")
        if unit == 1 and 30_000 < numbers.min() <= numbers.max() < 60_000:
            raise _BadTrace(
                "the timestamps may be a spreadsheet's day numbers. Format them as "
                "YYYY-MM-DD HH:MM:SS.fff, or as seconds from 0."
            )
        return numbers.to_numpy(np.float64) * unit

    wanted = "Write times as YYYY-MM-DD HH:MM:SS.fff."
    readings = [pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)]
    if readings[0].isna().any():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            readings += [
                pd.to_datetime(text, errors="coerce", utc=True, dayfirst=day_first)
                for day_first in (False, True)
            ]
    _require(max(readings, key=lambda times: times.count()).notna(), column, wanted)
    offsets = [(t - t.min()).dt.total_seconds().to_numpy() for t in readings if t.notna().all()]
    _require(offsets[0] == offsets[-1], column, f"Day and month may be either way round. {wanted}")
    return offsets[0]


def _block_ids(cell: Any, line: Any) -> list[int]:
    if isinstance(cell, str):
        return [int(digits) for digits in re.findall(r"-?\d{1,30}", cell)]
    if isinstance(cell, list) and all(isinstance(block, int) for block in cell):
        return cell
    if pd.isna(cell) is True:
        return []
    raise _BadTrace(f"line {line}: hash_ids is {str(cell)[:40]}. Write a list of whole numbers.")
