"""The real NPU packages, with CPU kernels behind their real op schemas.

The kernels are written from the op docs, in float64, and refuse what the docs say the NPU refuses.
"""

import torch
import torch_npu  # noqa: F401
from vllm.plugins import load_general_plugins

load_general_plugins()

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
    assert cos_sin_cache.shape[-1] == head_size and cos_sin_cache.dtype == query.dtype
    turn = torch.complex(*cos_sin_cache[positions].double().chunk(2, -1)).unsqueeze(1)
    for x in (query, key):
        assert x.is_contiguous() and x.dim() == 2 and x.numel()
        pairs = (
            x.view(len(x), -1, 2, head_size // 2).transpose(-1, -2)
            if is_neox_style
            else x.view(len(x), -1, head_size // 2, 2)
        )
        pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.double().contiguous()) * turn))


_npu, _atb = torch.library.Library("npu", "IMPL"), torch.library.Library("atb", "IMPL")
_npu.impl("npu_rms_norm", rms_norm, "CPU")
_npu.impl("npu_add_rms_norm", add_rms_norm, "CPU")
_npu.impl("npu_swiglu", swiglu, "CPU")
_atb.impl("_npu_rotary_embedding", rotary_embedding, "CPU")
