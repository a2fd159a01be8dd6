"""Run simulations on every core. Forked workers start with vLLM imported and the replicas built."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextvars import ContextVar
from typing import Any

_MOST_WORKERS = 8
_LOOK_SECONDS = 1.0
_tasks: list[Callable[[], Any]] = []
# For each task, when it began, when it last spoke, and the part of it that was done by then.
_marks: Any = None
_own: int | None = None
# It is told the seconds that are left, once that can be estimated.
watcher = ContextVar[Callable[[float], None]]("watcher", default=lambda _: None)


def run_all(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """The tasks start in this order. Only their results need to be picklable."""
    if not tasks:
        return []
    workers = min(len(tasks), os.cpu_count() or 1, _MOST_WORKERS)
    context = multiprocessing.get_context("fork")
    marks = [context.RawArray("d", 3) for _ in tasks]
    gc.freeze()  # or each worker's collections would copy every page of vLLM
    with ProcessPoolExecutor(workers, context, _start, (tasks, marks)) as pool:
        futures = [pool.submit(_run, index) for index in range(len(tasks))]
        while wait(futures, _LOOK_SECONDS).not_done:
            if (left := seconds_left(marks, workers, time.perf_counter())) is not None:
                watcher.get()(left)
        return [future.result() for future in futures]


def report_done(part: float) -> None:
    """From within a task."""
    if _own is not None:
        _marks[_own][1:] = time.perf_counter(), part


def seconds_left(marks: Sequence[Sequence[float]], workers: int, now: float) -> float | None:
    """A task that has not spoken yet is taken to last as long as the others."""
    lengths = [(spoke - began) / part if part else 0 for began, spoke, part in marks]
    if not any(lengths):
        return None
    usual = sum(lengths) / sum(map(bool, lengths))
    left = [
        max(0, (length or usual) - (now - began if began else 0))
        for length, (began, _, _) in zip(lengths, marks, strict=True)
    ]
    return max(*left, sum(left) / workers)


def _start(tasks: Sequence[Callable[[], Any]], marks: Any) -> None:
    global _marks
    _tasks[:], _marks = tasks, marks
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker with no traceback
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _run(index: int) -> Any:
    global _own
    _own, _marks[index][0] = index, time.perf_counter()
    result = _tasks[index]()
    report_done(1)
    return result
