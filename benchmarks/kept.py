"""vLLM's results, kept in `results/`. A run is deterministic, so each is made once.

The key holds the code that made it, so a change to the simulator, tuner or score starts afresh.
"""

import ast
import functools
import hashlib
import os
import pickle
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

FOLDER = Path("results/vllm")
_ROOT = Path(__file__).parent.parent
_CODE = (
    "ascend_serving/simulation/**/*.py",
    "ascend_serving/planning/*.py",
    "ascend_serving/planning/reports/report.py",
    "ascend_serving/traces/*.py",
    "ascend_serving/profiles/profile.py",
    "ascend_serving/engine/compat/*.py",
    "scheduler/cost/model.py",
    "benchmarks/*devices.py",
    "benchmarks/kernel_device.py",
    "benchmarks/workloads.py",
)
Result = TypeVar("Result")


@functools.cache
def code_hash(root: Path = _ROOT) -> str:
    files = sorted(file for pattern in _CODE for file in root.glob(pattern))
    trees = [ast.dump(ast.parse(file.read_bytes())) for file in files]
    return hashlib.sha256(repr([version("vllm"), trees]).encode()).hexdigest()[:16]


def kept(inputs: Any, compute: Callable[[], Result]) -> Result:
    """`inputs` are all that the result depends on besides the code, with a `repr` that is whole."""
    file = FOLDER / code_hash() / hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        (unfinished := file.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(compute()))
        unfinished.replace(file)
    return pickle.loads(file.read_bytes())
