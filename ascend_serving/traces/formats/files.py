"""Read a trace from its files, plain or gzipped, in whichever format they are."""

import csv
import gzip
import io
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import pandas as pd

from ascend_serving.config.sources.request_log import VARIABLE, LogLine
from ascend_serving.errors import UserError
from ascend_serving.traces.formats.agents import is_session, read_sessions
from ascend_serving.traces.formats.columns import BadTrace
from ascend_serving.traces.formats.log import is_log, parse_log, read_log
from ascend_serving.traces.formats.tables import read_table
from ascend_serving.traces.trace import Trace

MAX_BYTES = 2 << 30  # of a file that is read whole
MAX_LOG_BYTES = 64 << 30
_MAX_LINE = 64 << 20
_SNIFFED = 4 << 20  # past a log's cut-off first line, however long its prompt was
_GZIP = b"\x1f\x8b"
_LOG, _SESSION = "a request log", "a session"


def read_trace(
    paths: Path | Sequence[Path],
    time_unit: str | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> Trace:
    """Several files, or a folder of them, are the parts of a request log, or agents' sessions.

    `time_unit` is that of numeric timestamps. `warn` is told of each doubtful reading.
    """
    with _kinds_of([paths] if isinstance(paths, Path) else paths) as kinds:
        if _LOG in kinds.values():
            return read_log(_log_texts(kinds, warn), warn)
        if _SESSION in kinds.values():
            files = _only(_SESSION, kinds, warn)
            return read_sessions((path.name, _text(path, warn)) for path in files)
        if len(kinds) > 1:
            raise BadTrace("only a request log or sessions can be in several files. Give one file.")
        return read_table("".join(_text(path, warn) for path in kinds), time_unit, warn)


def log_lines(paths: Sequence[Path], warn: Callable[[str], None]) -> Iterator[LogLine]:
    """The whole lines of a request log's files or folders. There is at least one."""
    with _kinds_of(paths) as kinds:
        if _LOG not in kinds.values():
            found = "empty" if set(kinds.values()) <= {"empty"} else "not a request log"
            raise BadTrace(f"it is {found}. Give the files that {VARIABLE} has a server write.")
        yield from parse_log(_log_texts(kinds, warn), warn)


def holds_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with _kinds_of([path]) as kinds:
        return kinds[path] == _LOG


@contextmanager
def _kinds_of(named: Sequence[Path]) -> Iterator[dict[Path, str]]:
    """What each file holds. A fault in reading them within is told with their name."""
    try:
        folders = (sorted(filter(Path.is_file, p.iterdir())) if p.is_dir() else [p] for p in named)
        with tempfile.TemporaryDirectory() as copies:
            files = [_seekable(path, copies) for path in chain.from_iterable(folders)]
            yield {path: _kind(path) for path in files}
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or named[0]}: {error.strerror}.") from None
    except (BadTrace, pd.errors.ParserError, csv.Error) as error:
        others = f" and {len(named) - 1} more" if named[1:] else ""
        raise UserError(f"{named[0]}{others}: {str(error).strip()}") from None


def _only(kind: str, kinds: dict[Path, str], warn: Callable[[str], None]) -> list[Path]:
    for path in (path for path in kinds if kinds[path] not in (kind, "empty")):
        warn(f"left out {path}, which is not {kind}.")
    return [path for path in kinds if kinds[path] == kind]


def _log_texts(kinds: dict[Path, str], warn: Callable[[str], None]) -> Iterator[bytes]:
    files = _only(_LOG, kinds, warn)
    return chain.from_iterable(_lines(path, MAX_LOG_BYTES, warn) for path in files)


def _kind(path: Path) -> str:
    head = bytearray()
    for line in _lines(path, MAX_LOG_BYTES, lambda _: None):
        head += line
        if len(head) > _SNIFFED:
            break
    if is_log(head):
        return _LOG
    return _SESSION if is_session(head) else "a table" if head.strip() else "empty"


def _seekable(path: Path, folder: str) -> Path:
    """A pipe can be read only once."""
    if not path.is_fifo():
        return path
    with path.open("rb") as pipe, (copy := Path(folder, path.name)).open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return copy


def _text(path: Path, warn: Callable[[str], None]) -> str:
    data = b"".join(_lines(path, MAX_BYTES, warn))
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it in UTF-8, plain or gzipped.") from None


def _lines(path: Path, limit: int, warn: Callable[[str], None]) -> Iterator[bytes]:
    size, read = path.stat().st_size, 0
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        try:
            while line := source.readline(_MAX_LINE):
                if max(read := read + len(line), size) > limit:
                    raise BadTrace(
                        f"it is over {limit >> 30} GiB. Cut it to the part that you need."
                    )
                yield line
        except (EOFError, gzip.BadGzipFile, zlib.error):
            warn(f"{path} is cut off or damaged. Its whole lines before that place are read.")
