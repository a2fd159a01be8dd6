"""`ascend-serving serve`: vLLM's server, on the device that we choose."""

import os
import sys

from ascend_serving.cli.flags import command_parser, parse_line, prepare_environment, split_options
from ascend_serving.errors import UserError
from ascend_serving.ops.device import Device, DeviceError, select_device


def run(argv: list[str]) -> int:
    parser = command_parser("serve", "MODEL [flags]", "Run the OpenAI-compatible server.")
    _, line = split_options(parser, argv)
    try:
        device = select_device().device
    except DeviceError as error:
        raise UserError(str(error)) from None
    prepare_environment(on_npu=device is Device.NPU)
    if device is Device.CPU and sys.platform == "linux":
        # Saves importing vLLM a second time. Safe here, as this process has run no torch op.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")

    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.serve.utils.api_utils import cli_env_setup

    cli_env_setup()
    ServeSubcommand.cmd(parse_line(line))
    return 0
