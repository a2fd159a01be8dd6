"""Resolve a parsed launch line as a start would, without weights or a device."""

import argparse
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext

from ascend_serving.config.launch.resolve import resolve
from ascend_serving.config.sources.request_log import check_request_log
from ascend_serving.engine.compat.versions import untested_warning
from ascend_serving.engine.launch.arguments import read_line
from ascend_serving.engine.launch.hooks import check_keys
from ascend_serving.engine.launch.summary import summarise
from ascend_serving.engine.worker.vendor_ops import ops_mode
from ascend_serving.ops.device import Device


def dry_run(namespace: argparse.Namespace, device: Device) -> dict[str, Any]:
    args = AsyncEngineArgs.from_cli_args(namespace)
    check_keys(args)
    check_request_log()
    ops_mode()  # refuses a bad value
    line = read_line(args, device, UsageContext.OPENAI_API_SERVER)
    launch = resolve(line)
    warnings = [*filter(None, [untested_warning()]), *launch.warnings]
    return summarise(line, launch) | {"warnings": warnings}
