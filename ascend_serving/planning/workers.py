"""Run simulations on every core. Forked workers start with vLLM imported and the replicas built."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_MOST_WORKERS = 8
_tasks: list[Callable[[], Any]] = []


def run_all(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """The tasks start in this order. Only their results need to be picklable."""
    if not tasks:
        return []
    workers = min(len(tasks), os.cpu_count() or 1, _MOST_WORKERS)
    context = multiprocessing.get_context("fork")
    gc.freeze()  # or each worker's collections would copy every page of vLLM
    with ProcessPoolExecutor(workers, context, _start, (tasks,)) as pool:
        return list(pool.map(_run, range(len(tasks))))


def _start(tasks: Sequence[Callable[[], Any]]) -> None:
    _tasks[:] = tasks
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a worker with no traceback
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _run(index: int) -> Any:
    return _tasks[index]()
