"""Time our CUDA kernels beside eager PyTorch, torch.compile and a plain copy.

Run `python -m ops.benchmark` from the checkout. It needs only torch and triton, and a GPU.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .device import Device
from .registry import implementation
from .selfcheck import Case, qwen_cases, self_check

_TOKENS = (1, 16, 256, 1024, 4096, 16384)
_LARGE = 4096
_BANDWIDTH_TARGET = 0.85


def bytes_moved(case: Case, tokens: int) -> int:
    """Reads and writes of activations. Weights and angles are small enough to stay in cache."""
    rows = {"rms_norm": 2, "add_rms_norm": 4, "swiglu": 3, "rope": 2 * sum(case.heads)}[case.op]
    return rows * case.width * tokens * case.dtype.itemsize


def measure(
    case: Case, tokens: int, device: str, timer: Callable[[Callable[[], Any]], float]
) -> dict[str, float]:
    inputs = case.inputs(tokens, device)
    reference = implementation(case.op, Device.CPU)
    torch.compiler.reset()
    source = torch.empty(bytes_moved(case, tokens) // 2, dtype=torch.uint8, device=device)
    calls = {
        "ours": partial(implementation(case.op, Device(device)), *inputs),
        "eager": partial(reference, *inputs),
        "compiled": partial(torch.compile(reference, dynamic=False), *inputs),
        "copy": partial(torch.empty_like(source).copy_, source),
    }
    return {name: timer(call) for name, call in calls.items()}


def main() -> int:
    if not torch.cuda.is_available():
        print("This benchmark needs an NVIDIA GPU, and torch sees none.", file=sys.stderr)
        return 2
    from triton.testing import do_bench

    print(f"{torch.cuda.get_device_name()}, bf16, Qwen3-8B sizes, microseconds with L2 flushed")
    print(f"{'op':<14}{'tokens':>7}{'ours':>9}{'eager':>9}{'compiled':>9}{'copy':>9}  of copy")
    missed = 0
    for case in qwen_cases(torch.bfloat16):
        if fault := self_check(case, implementation(case.op, Device.CUDA), "cuda"):
            print(f"{case.op} is wrong: {fault}", file=sys.stderr)
            return 1
        for tokens in _TOKENS:
            times = measure(case, tokens, "cuda", partial(do_bench, return_mode="median"))
            share = times["copy"] / times["ours"]
            met = times["ours"] <= times["compiled"] and (
                tokens < _LARGE or share >= _BANDWIDTH_TARGET
            )
            missed += not met
            cells = "".join(f"{milliseconds * 1000:>9.1f}" for milliseconds in times.values())
            print(f"{case.op:<14}{tokens:>7}{cells}{share:>9.0%}{'' if met else '  missed'}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
