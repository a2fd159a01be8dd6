"""The reference ops against `transformers`, and the self-check against wrong ops."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from ascend_serving.ops import activation, norm, rotary
from ascend_serving.ops.device import Device
from ascend_serving.ops.linear import packed_linear
from ascend_serving.ops.paged_attention import lay_out, paged_attention, write_kv
from ascend_serving.ops.selfcheck import Case, self_check
from tests.support.op_cases import assert_agrees, assert_compiles, each_case, each_op


@each_case
def test_reference_in_every_dtype_and_layout(case):
    assert_agrees(case, Device.CPU, "cpu")


@each_op
def test_reference_compiles(case):
    assert_compiles(case, Device.CPU, "cpu")


def test_norms_and_swiglu_match_torch():
    x, residual, weight, eps = Case("add_rms_norm", 100, torch.float32).inputs(7, "cpu")
    normed, total = norm.add_rms_norm(x, residual, weight, eps)
    torch.testing.assert_close(normed, functional.rms_norm(x + residual, [100], weight, eps))
    torch.testing.assert_close(total, x + residual)
    gate, up = x.chunk(2, -1)
    torch.testing.assert_close(activation.swiglu(x), gate * gate.sigmoid() * up)


@pytest.mark.parametrize("neox", [True, False])
def test_rope_is_a_complex_rotation(neox):
    inputs = Case("rope", 16, torch.float32, rotary=8, neox=neox).inputs(5, "cpu")
    positions, query, _, cos_sin, *_ = inputs
    before, after = query.view(5, -1, 16), rotary.rope(*inputs)[0].view(5, -1, 16)

    def as_complex(x):
        return torch.complex(
            *((x[..., :4], x[..., 4:8]) if neox else (x[..., 0:8:2], x[..., 1:8:2]))
        )

    turn = torch.complex(*cos_sin[positions].chunk(2, -1)).unsqueeze(1)
    torch.testing.assert_close(as_complex(after), as_complex(before) * turn)
    assert torch.equal(after[..., 8:], before[..., 8:])


@pytest.mark.parametrize("window", [None, 20])
def test_paged_attention_matches_dense_attention(window):
    torch.manual_seed(0)
    block, batch = 16, [(1, 1), (1, 700), (30, 30), (1, 33), (600, 650), (1, 16), (1, 690)]
    cache = torch.randn(400, block, 3, 2, 8)
    table = torch.randperm(400)[: 50 * len(batch)].view(len(batch), 50).int()
    queries, expected, starts = [], [], [0]
    for row, (count, length) in enumerate(batch):
        key, value, query = (
            torch.randn(length, 3, 8),
            torch.randn(length, 3, 8),
            torch.randn(count, 6, 8),
        )
        position = torch.arange(length)
        write_kv(cache, key, value, table[row, position // block].long() * block + position % block)
        age = position[-count:, None] - position
        scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) * 0.3
        weights = scores.masked_fill((age < 0) | (age >= (window or length)), -torch.inf).softmax(
            -1
        )
        expected.append(torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(2, 1)))
        queries.append(query)
        starts.append(starts[-1] + count)

    groups = lay_out(starts, [length for _, length in batch], table, block, torch.float32, window)
    out = torch.empty(starts[-1], 6, 8)
    paged_attention(torch.cat(queries), cache, groups, 0.3, out)
    torch.testing.assert_close(out, torch.cat(expected))
    assert len(groups) == 6  # a chunk, three tiles of another, the long decodes and the short ones


def test_attention_in_16_bits_is_the_same_however_the_prompt_is_cut():
    torch.manual_seed(0)
    cache, query = torch.randn(19, 32, 2, 2, 64).bfloat16(), torch.randn(600, 4, 64).bfloat16()

    def attend(step):
        out = torch.empty_like(query)
        for end in range(step, len(query) + 1, step):
            groups = lay_out([0, step], [end], torch.arange(19)[None], 32, query.dtype)
            paged_attention(query[end - step : end], cache, groups, 0.125, out[end - step : end])
        return out

    assert torch.equal(attend(600), attend(50)) and torch.equal(attend(600), attend(1))


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="this CPU serves in fp32")
def test_a_row_of_a_linear_layer_is_the_same_alone_and_in_a_batch():
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(size).bfloat16() for size in ((120, 3072), (512, 3072), (512,)))
    linear = packed_linear(weight)
    whole = linear(x, bias)
    torch.testing.assert_close(whole, functional.linear(x, weight, bias))
    for rows in (1, 7):
        assert torch.equal(torch.cat([linear(part, bias) for part in x.split(rows)]), whole)


@pytest.mark.parametrize(
    ("wrong", "fault"),
    [
        (lambda x: activation.swiglu(x.flip(-1)), "off by"),
        (lambda x: activation.swiglu(x) * torch.nan, "off by nan"),
        (lambda x: x, "returns"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_self_check_catches(wrong, fault):
    assert fault in self_check(Case("swiglu", 64, torch.bfloat16), wrong, "cpu")


def test_ops_import_alone_and_start_no_device(pytestconfig):
    script = (
        "import sys; sys.modules.update(vllm=None, pydantic=None, ascend_serving=None);"
        "import torch, ops.benchmark, ops.kernels, ops.paged_attention, ops.race;"
        "ops.device.detect_device();"
        "assert not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)
