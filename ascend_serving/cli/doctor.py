"""`ascend-serving doctor`: what is on this machine, and whether it will work."""

import argparse
import json
from typing import Any

from ascend_serving.cli.flags import keep_stdout_clean, prepare_environment
from ascend_serving.ops.device import Device


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ascend-serving doctor",
        description="Show the device, the versions, whether this vLLM has all that we use, and "
        "which ops are ours and why. Exits 1 if it finds a problem.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, as for a bug report")
    options = parser.parse_args(argv)
    keep_stdout_clean()

    from ascend_serving.engine.diagnosis import examine_machine, examine_ops, examine_vllm

    found = examine_machine()
    if (selected := found["device"]["selected"]) and found["versions"]["vllm"]:
        prepare_environment(on_npu=selected == Device.NPU)
        found["vllm_check"], problems = examine_vllm(Device(selected))
        found["problems"] += problems
        found["versions_fit"] &= not problems
        # The vendor's layers are built from names that the check of the engine covers.
        if found["ops_mode"] and not found["vllm_check"]["changed"]["engine"]:
            found["ops"], problems = examine_ops(Device(selected), selected)
            found["problems"] += problems
    if options.json:
        print(json.dumps(found, indent=2))
    else:
        _show(found)
    return 1 if found["problems"] else 0


def _verdict(check: dict[str, Any] | None) -> str:
    if check is None:
        return "not run"
    if not check["passed"]:
        return "failed"
    return "passed" if check["tested"] else "passed, but this version is untested"


def _show(found: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table

    console, device = Console(markup=False, highlight=False), found["device"]
    facts = Table(show_header=False, box=None)
    facts.add_row("system", found["system"])
    facts.add_row(
        "device", f"{device['selected']} ({device['reason']})" if device["selected"] else "none"
    )
    for index, card in enumerate(device.get("cards", ())):
        facts.add_row(f"card {index}", card)
    for package, version in found["versions"].items():
        facts.add_row(package, version or "not installed")
    facts.add_row("versions fit", "yes" if found["versions_fit"] else "no")
    facts.add_row("check of vLLM's names", _verdict(found["vllm_check"]))
    facts.add_row("vLLM loads the plugin", "yes" if found["plugin_loads"] else "no")
    facts.add_row("ASCEND_SERVING_OPS", found["ops_mode"] or "not understood")
    console.print(facts)

    ops = Table("op", "runs as", "why", "self-check", "ours, us", "vendor's, us")
    ops.caption = "bf16, 256 tokens at Qwen3-8B's sizes"
    for name, op in found["ops"].items():
        vendor = op.get("vendor_error") or str(op["vendor_us"])
        ours = str(op["ours_us"] or "-")
        ops.add_row(name, op["implementation"], op["reason"], op["self_check"], ours, vendor)
    if found["ops"]:
        console.print(ops)
    for problem in found["problems"] or ["No problem found."]:
        console.print(problem)
