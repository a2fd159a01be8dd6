"""Build stand-ins for the CANN libraries that torch_npu links to. Every function returns an error."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

LIBRARIES = ("ascendcl", "hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "atb")
CANN_SYMBOL = re.compile(r"acl|Hccl|_ZN?K?(2ge|3atb)|_ZT[ISV]N(2ge|3atb)")


def main(folder):
    package = Path(sysconfig.get_path("platlib"), "torch_npu")
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", *package.rglob("*.so")], text=True)
    symbols = sorted({word for word in listing.split() if CANN_SYMBOL.match(word)})
    source = "".join(f"int {symbol}(void) {{ return 500000; }}\n" for symbol in symbols)
    folder.mkdir(exist_ok=True)
    for name in LIBRARIES:
        command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / f"lib{name}.so"]
        subprocess.run(command, input=source, text=True, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
