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
        command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / f"lib{name}.so"]
        subprocess.run(command, input=source, text=True, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
