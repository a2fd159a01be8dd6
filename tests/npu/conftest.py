"""The real NPU packages, with CPU kernels behind their real op schemas.

The kernels are written from the op docs, in float64, and refuse what the docs say the NPU refuses.
"""

import sys
from importlib import import_module
from unittest.mock import Mock

import torch
import torch_npu  # noqa: F401
from vllm.plugins import load_general_plugins

# vllm-ascend imports these linear-attention kernels and KV transports, and no test runs one.
for name in ("fla_npu.ops.ascendc", "mooncake.engine", "mooncake.store"):
    sys.modules[name] = Mock()
load_general_plugins()
# vLLM would import the whole stack again, in a new process, for each kind of model.
import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def rms_norm(x, gamma, epsilon=1e-6):
    assert x.dtype == gamma.dtype and x.dtype in DTYPES and 2 <= x.dim() <= 8 and x.numel()
    assert gamma.shape == x.shape[-1:]
    rstd = (x.double().pow(2).mean(-1, keepdim=True) + epsilon) ** -0.5
    return (x * rstd * gamma).to(x.dtype).contiguous(), rstd.float()


def add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    assert (x1.shape, x1.dtype) == (x2.shape, x2.dtype)
    total = (x1 + x2).contiguous()
    return *rms_norm(total, gamma, epsilon), total


def swiglu(x, dim=-1):
    assert x.dtype in DTYPES and x.numel()
    a, b = x.double().chunk(2, dim)
    return (a * a.sigmoid() * b).to(x.dtype).contiguous()


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox_style):
    """ATB's, which vllm-ascend's own layer calls where it has no Triton."""
    assert cos_sin_cache.shape[-1] == head_size and cos_sin_cache.dtype == query.dtype
    for x in (query, key):
        assert x.is_contiguous() and x.dim() == 2 and x.numel()
        _turn(x.view(len(x), -1, head_size), cos_sin_cache[positions], is_neox_style)


def _turn(heads, angles, in_halves):
    turn = torch.complex(*angles.double().chunk(2, -1)).unsqueeze(1)
    pairs = heads.unflatten(-1, (2, -1)).mT if in_halves else heads.unflatten(-1, (-1, 2))
    pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.double().contiguous()) * turn))


def mrope(
    positions,
    query,
    key,
    cache,
    head_size,
    *,
    mrope_section=None,
    rotary_mode="half",
    cache_mode=None,
):
    assert cache_mode in (None, "default")
    width = cache.shape[-1]
    assert query.dim() == key.dim() == cache.dim() == 2 and query.dtype == cache.dtype
    assert width % (16 if query.dtype == torch.float32 else 32) == 0
    assert positions.dim() == 1 and mrope_section in (None, [0, 0, 0])
    in_halves = {"half": True, "interleave": False}[rotary_mode]
    results = query.clone(), key.clone()
    for x in results:
        _turn(x.unflatten(-1, (-1, head_size))[..., :width], cache[positions], in_halves)
    return results


def rotary_mul(x, r1, r2, rotary_mode="half", rotate=None):
    assert x.dim() == 4 and x.numel() and x.shape[-1] % 2 == 0 and rotate is None
    assert r1.shape == r2.shape == (1, x.shape[1], 1, x.shape[3]) and r1.dtype == x.dtype
    if rotary_mode == "half":
        first, second = x.chunk(2, -1)
        partner = torch.cat((-second, first), -1)
    else:
        assert rotary_mode == "interleave"
        partner = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return (r1.double() * x + r2.double() * partner).to(x.dtype).contiguous()


_npu, _atb = torch.library.Library("npu", "IMPL"), torch.library.Library("atb", "IMPL")
_npu.impl("npu_rms_norm", rms_norm, "CPU")
_npu.impl("npu_add_rms_norm", add_rms_norm, "CPU")
_npu.impl("npu_swiglu", swiglu, "CPU")
_npu.impl("npu_mrope", mrope, "CPU")
_npu.impl("npu_rotary_mul", rotary_mul, "CPU")
_atb.impl("_npu_rotary_embedding", rotary_embedding, "CPU")
