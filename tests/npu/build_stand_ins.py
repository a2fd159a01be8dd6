"""Build stand-ins for the CANN libraries that torch_npu links to. Every call fails."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

LIBRARIES = ("ascendcl", "hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "atb")
CANN_SYMBOL = re.compile(r"acl|Hccl|Msprof|rt[A-Z]|_ZN?K?(2ge|3atb)|_ZT[ISV]N(2ge|3atb)")
# These return text, which torch_npu reads after a failure.
TEXTS = {"aclGetRecentErrMsg": '"no NPU"', "aclrtGetSocName": '"Ascend910B1"'}
# torch_npu expects torch's CPU build. PyPI has the CUDA build, whose allocator has registered the
# same settings already, and a second registration aborts. A preloaded library skips it.
REGISTER_ALLOCATOR_SETTINGS = "registerDeviceConfigParserHook"


def main(folder):
    package = Path(sysconfig.get_path("platlib"), "torch_npu")
    needed = symbols("--undefined-only", *package.rglob("*.so"))
    own = symbols("--defined-only", package / "lib" / "libtorch_npu.so")
    folder.mkdir(exist_ok=True)
    for name in LIBRARIES:
        build(folder / f"lib{name}.so", filter(CANN_SYMBOL.match, needed))
    build(folder / "preload.so", (name for name in own if REGISTER_ALLOCATOR_SETTINGS in name))


def symbols(*arguments):
    return sorted(set(subprocess.check_output(["nm", "-D", *arguments], text=True).split()))


def build(library, names):
    source = "".join(
        f"long {name}(void) {{ return (long) {TEXTS.get(name, 500000)}; }}\n" for name in names
    )
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
