"""Read a trace: a request log, Azure's CSV or Mooncake's JSON lines, as people save them."""

import csv
import gzip
import io
import json
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ascend_serving.bench.trace import Trace
from ascend_serving.bench.trace_columns import (
    BadTrace,
    read_block_ids,
    read_counts,
    read_names,
    read_priorities,
)
from ascend_serving.bench.trace_log import is_log, read_log
from ascend_serving.bench.trace_times import read_seconds
from ascend_serving.errors import UserError

MAX_BYTES = 2 << 30
_HEADER_WITHIN_LINES = 50
_SNIFFED = 2000
_LOG_SNIFFED = 4 << 20  # past a cut-off first line, however long its prompt was
_GZIP = b"\x1f\x8b"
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


def read_trace(
    paths: Path | Sequence[Path],
    time_unit: str | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> Trace:
    """Several files, or a folder of them, are the parts of a request log.

    `time_unit` is that of numeric timestamps. `warn` is told of each doubtful reading.
    """
    named = [paths] if isinstance(paths, Path) else list(paths)
    try:
        texts = _read_files(named, warn)
        if logs := [text for text in texts.values() if is_log(text[:_LOG_SNIFFED])]:
            for path, text in texts.items():
                if text.strip() and not is_log(text[:_LOG_SNIFFED]):
                    warn(f"left out {path}, which is not a request log.")
            return read_log(chain.from_iterable(text.split("\n") for text in logs), warn)
        if len(texts) > 1:
            raise BadTrace("only a request log can be in several files. Give one file.")
        return _read_table("".join(texts.values()), time_unit, warn)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or named[0]}: {error.strerror}.") from None
    except (BadTrace, pd.errors.ParserError, csv.Error) as error:
        others = f" and {len(named) - 1} more" if named[1:] else ""
        raise UserError(f"{named[0]}{others}: {str(error).strip()}") from None


def _read_files(named: list[Path], warn: Callable[[str], None]) -> dict[Path, str]:
    texts, room = {}, MAX_BYTES
    for name in named:
        for path in sorted(filter(Path.is_file, name.iterdir())) if name.is_dir() else [name]:
            data = _read_bytes(path, room, warn)
            room -= len(data)
            # A log may be cut within a character.
            errors = "replace" if is_log(data[:_LOG_SNIFFED].decode("latin-1")) else "strict"
            try:
                texts[path] = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors).read()
            except UnicodeDecodeError:
                raise UserError(
                    f"{path} is not UTF-8 text. Save it as CSV or JSONL in UTF-8, plain or gzipped."
                ) from None
    return texts


def _read_bytes(path: Path, room: int, warn: Callable[[str], None]) -> bytes:
    data, size = bytearray(), path.stat().st_size
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        try:
            while chunk := source.read1(1 << 20):
                data += chunk
                if max(len(data), size) > room:
                    raise BadTrace(
                        f"it is over {MAX_BYTES >> 30} GiB. Cut it to the part that you need."
                    )
        except (EOFError, gzip.BadGzipFile, zlib.error):
            warn(f"{path} is cut off or damaged. Its whole lines before that place are read.")
            del data[data.rfind(b"\n") + 1 :]
    return bytes(data)


def _read_table(text: str, time_unit: str | None, warn: Callable[[str], None]) -> Trace:
    if not text.strip():
        raise BadTrace("it has no requests.")
    is_json = re.search(r'^[\s\[]*\{\s*"', text[:_SNIFFED], re.MULTILINE)
    table, usual_unit = _read_json_lines(text) if is_json else _read_csv(text)
    table = table.dropna(how="all")
    if table.empty:
        raise BadTrace("it has no requests.")
    return _to_trace(table, read_seconds(table["timestamp"], usual_unit, time_unit, warn))


def _columns(names: Iterable[Any]) -> dict[Any, str]:
    found = {name: _SPELLINGS.get(re.sub("[^a-z]", "", str(name).lower())) for name in names}
    return {name: column for name, column in found.items() if column}


def _read_csv(text: str) -> tuple[pd.DataFrame, str]:
    """The table, indexed by line number, and the usual unit of its numeric timestamps."""
    source = io.StringIO(text)
    for number in range(1, _HEADER_WITHIN_LINES + 1):
        line = source.readline()
        for separator in ",;\t|":
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            columns = _columns(names)
            if set(_REQUIRED) <= set(columns.values()):
                if sum(name in columns for name in names) > len(set(columns.values())):
                    raise BadTrace(f"line {number} names a column twice. Remove one of them.")
                with warnings.catch_warnings():
                    warnings.simplefilter("error", pd.errors.ParserWarning)
                    table = _read_rows(source, separator, len(names) + 1, number)
                table = table.rename(columns={names.index(n): c for n, c in columns.items()})
                mooncake = any("length" in name.lower() for name in columns)
                return table[list(columns.values())], "ms" if mooncake else "s"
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


def _read_json_lines(text: str) -> tuple[pd.DataFrame, str]:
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
    return table[list(columns)].rename(columns=columns), "ms"


def _to_trace(table: pd.DataFrame, seconds: Any) -> Trace:
    order = np.argsort(seconds, kind="stable")
    prefixes = None
    if "prefixes" in table:
        cells = [read_block_ids(cell, line) for line, cell in table["prefixes"].items()]
        prefixes = [cells[i] for i in order]
    readers = {"tenant": read_names, "session": read_names, "priority": read_priorities}
    labels = {
        name: read(table[name])[order].tolist() for name, read in readers.items() if name in table
    }
    return Trace(
        seconds[order],
        read_counts(table["prompt"])[order],
        read_counts(table["output"])[order],
        prefixes,
        labels=labels,
    )
