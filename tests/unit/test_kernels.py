"""The Triton kernels without a GPU: run in the interpreter, and compiled ahead of time."""

import os
import subprocess
import sys

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from ascend_serving.ops import kernels
from ascend_serving.ops.selfcheck import Case, qwen_cases


@pytest.mark.slow
def test_kernels_agree_with_the_reference_in_the_interpreter(pytestconfig):
    # Triton reads this switch as it is imported, so it takes a process of its own.
    command = [sys.executable, "-m", "pytest", "-q", "tests/support/interpreted_kernels.py"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, check=True)


class Compiler:
    """Takes a kernel's place, and compiles it for the arguments that its launcher passes."""

    def __init__(self, kernel, capability):
        self.kernel, self.capability, self.binaries = kernel, capability, []

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, **options):
        pairs = list(zip(self.kernel.params, args, strict=True))
        signature = {p.name: "constexpr" if p.is_constexpr else mangle_type(a) for p, a in pairs}
        constants = {p.name: a for p, a in pairs if p.is_constexpr}
        source = triton.compiler.ASTSource(self.kernel, signature, constants)
        compiled = triton.compile(source, GPUTarget("cuda", self.capability, 32), options)
        self.binaries.append(compiled.asm["cubin"])


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "case",
    [
        *qwen_cases(torch.bfloat16),
        Case("rope", 80, torch.float16, 24, False),
        Case("rms_norm", 128, torch.float32),
    ],
    ids=lambda case: f"{case.op}-{case.width}",
)
def test_kernels_compile(case, capability, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    name = "norm_kernel" if "norm" in case.op else f"{case.op}_kernel"
    compiler = Compiler(getattr(kernels, name), capability)
    monkeypatch.setattr(kernels, name, compiler)
    getattr(kernels, case.op)(*case.inputs(4, "cpu"))
    (binary,) = compiler.binaries
    assert binary.startswith(b"\x7fELF")
