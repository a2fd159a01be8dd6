"""Run by test_kernels.py, under TRITON_INTERPRET=1."""

import torch

from ascend_serving.ops import benchmark
from ascend_serving.ops.device import Device
from ascend_serving.ops.registry import implementation
from tests.support.op_cases import assert_agrees, assert_compiles, each_case, each_op


@each_case
def test_agrees(case):
    assert_agrees(case, Device.CUDA, "cpu")


@each_op
def test_survives_torch_compile(case):
    assert_compiles(case, Device.CUDA, "cpu")
    torch.library.opcheck(getattr(torch.ops.ascend_serving, case.op), case.inputs(3, "cpu"))


@each_op
def test_the_benchmark_counts_the_bytes_that_are_moved(case):
    inputs = case.inputs(3, "cpu")
    result = implementation(case.op, Device.CUDA)(*inputs)
    tensors = [*inputs, *(result if isinstance(result, tuple) else [result])]
    moved = sum(x.nbytes for x in tensors if torch.is_tensor(x) and x.dim() == 2 and len(x) == 3)
    assert benchmark.bytes_moved(case, 3) == moved
