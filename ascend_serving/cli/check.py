"""`ascend-serving check`: what a launch line resolves to, without weights or a device."""

import json
from typing import Any

from ascend_serving.cli.flags import (
    command_parser,
    parse_line,
    prepare_for_reading,
    refuse_launch_quickly,
    split_options,
)
from ascend_serving.config.errors import LaunchError
from ascend_serving.errors import UserError
from ascend_serving.ops.device import Device, DeviceError, detect_device

_ALWAYS = ("scheduler", "chunked_prefill", "prefix_caching", "max_num_batched_tokens", "graph_mode")


def run(argv: list[str]) -> int:
    parser = command_parser(
        "check",
        "MODEL [flags] [--device npu|cuda|cpu] [--json]",
        "Resolve a launch line without weights or a device. Exits 0, or 2 on a refusal.",
    )
    parser.add_argument(
        "--device",
        type=str.lower,
        choices=[device.value for device in Device],
        help="the device to check for (default: this machine's)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options, line = split_options(parser, argv)
    try:
        refuse_launch_quickly(line)
        device = Device(options.device) if options.device else detect_device().device
    except DeviceError as error:
        raise UserError(str(error)) from None
    except LaunchError as error:
        result = _refused(error)
    else:
        prepare_for_reading()
        result = check_line(line, device)

    if options.json:
        print(json.dumps(result, indent=2))
        return 2 if result["errors"] else 0
    if errors := result.pop("errors"):
        raise LaunchError(*errors)

    from ascend_serving.engine.launch.summary import as_table

    warnings = result.pop("warnings")
    print("The launch line is accepted:", as_table(result), sep="\n")
    for warning in warnings:
        print("Warning:", warning)
    return 0


def _refused(error: UserError) -> dict[str, Any]:
    problems = error.problems if isinstance(error, LaunchError) else [str(error)]
    return dict.fromkeys(_ALWAYS) | {"warnings": [], "errors": problems}


def check_line(flags: list[str], device: Device) -> dict[str, Any]:
    from ascend_serving.engine.compat import check

    try:
        check.require_if_untested([check.Part.ENGINE, check.Part.SERVER])
        from ascend_serving.engine.launch.dry_run import dry_run

        return dry_run(parse_line(flags), device) | {"errors": []}
    except UserError as error:
        return _refused(error)
