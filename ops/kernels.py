"""Triton kernels for CUDA, and their launchers.

Each kernel loads, computes in fp32, and rounds once as it stores. Offsets are 64-bit, since 16,384
tokens of a wide layer come near the limit of 32. Tile sizes follow common practice and have not
been tuned on a GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048  # elements that one program handles, where its rows are short enough


@triton.jit
def norm_kernel(  # type: ignore[no-untyped-def]
    x, residual, weight, out, total, rows, inner, x_outer, x_inner, r_outer, r_inner, eps,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < WIDTH)
    token, head = row // inner, row % inner
    values = tl.load(x + token * x_outer + head * x_inner + column, mask, 0.0).to(tl.float32)
    if ADD:
        source = residual + token * r_outer + head * r_inner + column
        values += tl.load(source, mask, 0.0).to(tl.float32)
        tl.store(total + row * WIDTH + column, values, mask)
    scale = tl.rsqrt(tl.sum(values * values, axis=1) / WIDTH + eps).to(tl.float32)
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, values * scale[:, None] * gain, mask)


@triton.jit
def swiglu_kernel(x, out, stride, HALF: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    tiles: tl.constexpr = (HALF + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    mask = column < HALF
    gate = tl.load(x + row * stride + column, mask, 0.0).to(tl.float32)
    up = tl.load(x + row * stride + HALF + column, mask, 0.0).to(tl.float32)
    tl.store(out + row * HALF + column, gate * tl.sigmoid(gate) * up, mask)


@triton.jit
def _rotate_heads(  # type: ignore[no-untyped-def]
    source, target, cos, sin, HEADS: tl.constexpr, HEAD_ROWS: tl.constexpr, SIZE: tl.constexpr,
    HALF: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr, NEOX: tl.constexpr,
):  # fmt: skip
    head = tl.arange(0, HEAD_ROWS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    mask = (head < HEADS) & (pair < HALF)
    if NEOX:
        first = head * SIZE + pair
        second = first + HALF
    else:
        first = head * SIZE + 2 * pair
        second = first + 1
    a = tl.load(source + first, mask, 0.0).to(tl.float32)
    b = tl.load(source + second, mask, 0.0).to(tl.float32)
    tl.store(target + first, a * cos - b * sin, mask)
    tl.store(target + second, b * cos + a * sin, mask)
    if 2 * HALF < SIZE:
        column = 2 * HALF + tl.arange(0, REST)[None, :]
        passing = (head < HEADS) & (column < SIZE)
        offset = head * SIZE + column
        tl.store(target + offset, tl.load(source + offset, passing), passing)


@triton.jit
def rope_kernel(  # type: ignore[no-untyped-def]
    positions, query, key, cos_sin, query_out, key_out, query_stride, key_stride,
    Q_HEADS: tl.constexpr, Q_ROWS: tl.constexpr, K_HEADS: tl.constexpr, K_ROWS: tl.constexpr,
    SIZE: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr, REST: tl.constexpr,
    NEOX: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, PAIRS)[None, :]
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * 2 * HALF + pair
    cos = tl.load(angles, pair < HALF, 0.0).to(tl.float32)
    sin = tl.load(angles + HALF, pair < HALF, 0.0).to(tl.float32)
    _rotate_heads(
        query + token * query_stride, query_out + token * Q_HEADS * SIZE, cos, sin,
        Q_HEADS, Q_ROWS, SIZE, HALF, PAIRS, REST, NEOX,
    )  # fmt: skip
    _rotate_heads(
        key + token * key_stride, key_out + token * K_HEADS * SIZE, cos, sin,
        K_HEADS, K_ROWS, SIZE, HALF, PAIRS, REST, NEOX,
    )  # fmt: skip


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _by_head(x: Tensor) -> Tensor:
    """As `[tokens, heads, width]`. A slice of the fused QKV output needs no copy for that."""
    return _dense_rows(x if x.dim() == 3 else x.reshape(-1, 1, x.shape[-1]))


def _norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape)
    total = out if residual is None else torch.empty_like(out)
    if x.numel():
        width = x.shape[-1]
        rows = x.numel() // width
        columns = triton.next_power_of_2(width)
        per_program = max(1, _TILE // columns)
        x = _by_head(x)
        other = x if residual is None else _by_head(residual)
        norm_kernel[(triton.cdiv(rows, per_program),)](
            x, other, weight.contiguous(), out, total, rows, x.shape[1], *x.stride()[:2],
            *other.stride()[:2], eps, width, columns, per_program, residual is not None,
            num_warps=min(16, max(4, columns // 512)),
        )  # fmt: skip
    return out, total


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _norm(x, None, weight, eps)[0]


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _norm(x, residual, weight, eps)


def swiglu(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], half))
    if out.numel():
        rows = _dense_rows(x.reshape(-1, 2 * half))
        columns = min(_TILE // 2, triton.next_power_of_2(half))
        programs = len(rows) * triton.cdiv(half, columns)
        swiglu_kernel[(programs,)](rows, out, rows.stride(0), half, columns)
    return out


def rope(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, head_size: int, neox: bool
) -> tuple[Tensor, Tensor]:
    query_out, key_out = query.new_empty(query.shape), key.new_empty(key.shape)
    if len(positions):
        query, key = _dense_rows(query), _dense_rows(key)
        q_heads, k_heads = query.shape[-1] // head_size, key.shape[-1] // head_size
        half = cos_sin.shape[-1] // 2
        power = triton.next_power_of_2
        rope_kernel[(len(positions),)](
            positions.contiguous(), query, key, cos_sin.contiguous(), query_out, key_out,
            query.stride(0), key.stride(0), q_heads, power(q_heads), k_heads, power(k_heads),
            head_size, half, power(half), power(max(1, head_size - 2 * half)), neox,
        )  # fmt: skip
    return query_out, key_out
