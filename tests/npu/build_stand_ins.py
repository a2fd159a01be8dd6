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
# torch_npu expects torch's CPU build. PyPI has the CUDA build, whose allocator has taken the names
# of some settings, and taking one twice aborts. Preloaded, this gives each allocator its own names.
PRELOAD = """
#include <string>
#include <unordered_set>
using Keys = std::unordered_set<std::string>;
namespace c10::CachingAllocator {
struct AcceleratorAllocatorConfig { static Keys& getMutableKeys(); };
Keys& AcceleratorAllocatorConfig::getMutableKeys() { return *new Keys; }
}
"""


def main(folder):
    package = Path(sysconfig.get_path("platlib"), "torch_npu")
    listing = subprocess.check_output(
        ["nm", "-D", "--undefined-only", *package.rglob("*.so")], text=True
    )
    symbols = sorted({word for word in listing.split() if CANN_SYMBOL.match(word)})
    source = "".join(
        f"long {name}(void) {{ return (long) {TEXTS.get(name, 500000)}; }}\n" for name in symbols
    )
    folder.mkdir(exist_ok=True)
    for name in LIBRARIES:
        build(folder / f"lib{name}.so", source, "c")
    build(folder / "preload.so", PRELOAD, "c++")


def build(library, source, language):
    command = ["g++", "-shared", "-fPIC", "-x", language, "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
