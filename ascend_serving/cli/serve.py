"""`ascend-serving serve`: vLLM's server, on the device that we choose."""

import errno
import os
import signal
import sys

from ascend_serving.cli.flags import (
    command_parser,
    parse_line,
    prepare_environment,
    refuse_launch_quickly,
    split_options,
)
from ascend_serving.errors import UserError
from ascend_serving.ops.device import Device, DeviceError, select_device
from ascend_serving.simulation.emulation import launch as emulation

# The default of --shutdown-timeout. vLLM's own, 0, cuts off the answers in flight.
DRAIN_SECONDS = 25


def run(argv: list[str]) -> int:
    parser = command_parser("serve", "MODEL [flags]", "Run the OpenAI-compatible server.")
    parser.add_argument(
        "--emulate",
        metavar="PROFILE",
        help="load no weights: each step takes this profile's time, and the tokens are filler",
    )
    options, line = split_options(parser, argv)
    # It asks for a reload, which must not end a server that is still starting.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    refuse_launch_quickly(line)
    if options.emulate is not None:
        emulation.begin(options.emulate)
    try:
        device = select_device().device
    except DeviceError as error:
        raise UserError(str(error)) from None
    prepare_environment(on_npu=device is Device.NPU)
    if device is Device.CPU and sys.platform == "linux":
        # Saves importing vLLM a second time. Safe here, as this process has run no torch op.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")

    from vllm.entrypoints.cli.serve import ServeSubcommand

    from ascend_serving.engine.compat import server as compat
    from ascend_serving.server.lifecycle.exit import watch_exit

    compat.SET_UP_ENVIRONMENT.get()()
    args = parse_line(line, parser, shutdown_timeout=DRAIN_SECONDS)
    compat.configure_logging(args)
    if options.emulate is not None:
        emulation.adapt_line(args)
    stopped_itself = watch_exit()
    try:
        ServeSubcommand.cmd(args)
    except RuntimeError as error:
        if not str(error).startswith("Engine core initialization failed"):
            raise
        print("The engine did not start. Its own log, above, names the cause.", file=sys.stderr)
        return 1
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
            raise
        raise UserError(f"Cannot listen: {error.strerror}. Change --host or --port.") from None
    return int(stopped_itself())
