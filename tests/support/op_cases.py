"""The shapes that every implementation of every op must get right."""

import pytest
import torch

from ascend_serving.ops.registry import implementation
from ascend_serving.ops.selfcheck import DTYPES, Case, disagreement

CASES = [
    case
    for dtype in DTYPES
    for case in (
        *(
            Case(op, width, dtype)
            for op in ("rms_norm", "add_rms_norm", "swiglu")
            for width in (64, 1100)
        ),
        Case("rope", 64, dtype),
        Case("rope", 64, dtype, neox=False),
        Case("rope", 80, dtype, rotary=24, heads=(7, 1)),
        Case("rope", 80, dtype, rotary=24, neox=False, heads=(3, 3)),
    )
]
each_case = pytest.mark.parametrize(
    "case", CASES, ids=lambda c: f"{c.op}-{c.width}-{str(c.dtype)[6:]}-{c.rotary}-{c.neox}"
)
each_op = pytest.mark.parametrize(
    "case", {case.op: case for case in CASES}.values(), ids=lambda c: c.op
)


def _restrided(x, layout):
    if not (isinstance(x, torch.Tensor) and x.is_floating_point() and x.dim() == 2):
        return x
    if layout == "rows apart":
        return torch.cat((x, x), dim=1)[:, : x.shape[1]]
    if layout == "transposed":
        return x.t().contiguous().t()
    if layout == "by head":  # as Qwen3 normalises each head of a slice of the QKV output
        return torch.stack((x, x * 2, x), dim=1)[:, :2]
    return x


def assert_agrees(case, device, on):
    function = implementation(case.op, device)
    layouts = ["dense", "rows apart", "transposed"] + ["by head"] * (case.op != "rope")
    for tokens, layout in [(0, "dense"), (1, "dense"), *((5, layout) for layout in layouts)]:
        inputs = tuple(_restrided(x, layout) for x in case.inputs(tokens, on))
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        before = [x.clone() for x in tensors]
        assert disagreement(case.op, function, inputs) is None, (tokens, layout)
        assert all(map(torch.equal, tensors, before)), "an input was changed"


def assert_compiles(case, device, on, backend="aot_eager"):
    torch.compiler.reset()
    compiled = torch.compile(implementation(case.op, device), fullgraph=True, backend=backend)
    for tokens in (3, 8):  # the second size makes the token dimension dynamic
        assert disagreement(case.op, compiled, case.inputs(tokens, on)) is None
