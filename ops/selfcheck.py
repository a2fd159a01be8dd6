"""Hold an implementation against the reference, on the device that it will run on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .device import Device
from .registry import Function, implementation

# A few units in the last place: devices round at different points.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
DTYPES = tuple(_TOLERANCE)
_TOKENS = (1, 37)
_POSITIONS = 512
EPS = 1e-6


@dataclass(frozen=True)
class Case:
    """One op at one layer's size."""

    op: str
    width: int  # of the output; for rope, of a head
    dtype: torch.dtype
    rotary: int | None = None  # None rotates the whole head
    neox: bool = True
    heads: tuple[int, int] = (8, 2)

    def inputs(self, tokens: int, device: str) -> tuple[Any, ...]:
        generator = torch.Generator().manual_seed(tokens)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(device, self.dtype)

        if self.op == "swiglu":
            return (draw(tokens, 2 * self.width),)
        if self.op != "rope":
            x = [draw(tokens, self.width) for _ in range(1 + (self.op == "add_rms_norm"))]
            return (*x, draw(self.width), EPS)
        # As in a model, query and key are slices of one projection.
        sizes = [heads * self.width for heads in (*self.heads, self.heads[1])]
        query, key, _ = draw(tokens, sum(sizes)).split(sizes, dim=-1)
        angles = 3 * draw(_POSITIONS, (self.rotary or self.width) // 2)
        positions = torch.randint(_POSITIONS, (tokens,), generator=generator).to(device)
        cos_sin = torch.cat((angles.cos(), angles.sin()), dim=-1)
        return positions, query, key, cos_sin, self.width, self.neox


def qwen_cases(dtype: torch.dtype) -> list[Case]:
    """Qwen3-8B's layers."""
    return [
        Case("rms_norm", 4096, dtype),
        Case("add_rms_norm", 4096, dtype),
        Case("swiglu", 12288, dtype),
        Case("rope", 128, dtype, heads=(32, 8)),
    ]


def disagreement(op: str, function: Function, inputs: tuple[Any, ...]) -> str | None:
    """How `function` differs from the reference in fp32 on the CPU, or None."""
    dtype = next(x.dtype for x in inputs if isinstance(x, Tensor) and x.is_floating_point())
    expected = _as_tuple(implementation(op, Device.CPU)(*map(_widened, inputs)))
    for got, want in zip(_as_tuple(function(*inputs)), expected, strict=True):
        if got.shape != want.shape or got.dtype != dtype:
            return f"it returns {got.dtype} {tuple(got.shape)}, not {dtype} {tuple(want.shape)}"
        error = (got.cpu().float() - want).abs() / (1 + want.abs())
        if not (error <= _TOLERANCE[dtype]).all():
            return f"it is off by {error.max():.3g}, where {_TOLERANCE[dtype]} is allowed"
    return None


def self_check(case: Case, function: Function, device: str) -> str | None:
    """What is wrong with `function` on this device, or None."""
    try:
        for tokens in _TOKENS:
            if fault := disagreement(case.op, function, case.inputs(tokens, device)):
                return fault
    except Exception as error:  # a vendor's op can raise anything, and must not stop the server
        return f"it raises {type(error).__name__}: {error}"
    return None


def _widened(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to("cpu", torch.float32 if value.is_floating_point() else value.dtype, copy=True)


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)
