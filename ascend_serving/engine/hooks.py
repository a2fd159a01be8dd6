"""Wrap the vLLM methods that all four ways in pass through."""

import argparse
import sys
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.platforms import current_platform

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch import resolve
from ascend_serving.config.schema import SchedulerKeys, is_ours, read_request_keys
from ascend_serving.config.source import read_additional_config
from ascend_serving.engine import seams, worker
from ascend_serving.engine.arguments import apply_launch, read_line
from ascend_serving.engine.carrier import attach, launch_of
from ascend_serving.engine.coverage import switched_off
from ascend_serving.engine.summary import as_table, summarise
from ascend_serving.errors import UserError
from ascend_serving.ops.device import Choice, Device, DeviceError, select_device
from ascend_serving.scheduler.settings import OrderName

# Under vLLM's name, so that its log settings apply.
logger = init_logger("vllm.ascend_serving")
MIDDLEWARE = "ascend_serving.server.middleware.Middleware"
OLD_FLAGS = ("preemption_mode", "swap_space", "num_scheduler_steps", "priority_weights")


def install() -> None:
    seams.wrap(EngineArgs, "add_cli_args")(_add_cli_args)
    seams.wrap(EngineArgs, "from_cli_args")(_from_cli_args)
    seams.wrap(EngineArgs, "create_engine_config")(_create_engine_config)
    seams.on_request_params(validate_request)
    worker.install()


def _add_cli_args(original: Any, parser: Any) -> Any:
    if current_platform.is_unspecified():  # vLLM would fail next, without the cause
        try:
            select_device()
        except DeviceError as error:
            parser.exit(2, f"{error}\n")
    parser = original(parser)
    seams.option(parser, "--additional-config").type = _additional_config
    return parser


def _additional_config(value: str) -> dict[str, Any]:
    try:
        return read_additional_config(value)
    except LaunchError as error:
        raise argparse.ArgumentTypeError(" ".join(error.problems)) from None


def _from_cli_args(original: Any, cls: type, namespace: argparse.Namespace) -> Any:
    args = original(cls, namespace)
    args.from_command_line = True
    args.old_flags = {
        "--" + name.replace("_", "-"): value
        for name in OLD_FLAGS
        if (value := getattr(namespace, name, None)) is not None
    }
    # vLLM reads this list later, when it builds the app.
    middleware = getattr(namespace, "middleware", None)
    if middleware is not None and _concerns_us(args) and MIDDLEWARE not in middleware:
        namespace.middleware = [*middleware, MIDDLEWARE]
    return args


def _concerns_us(args: Any) -> bool:
    config = args.additional_config
    keys = config if isinstance(config, dict) else ()
    misplaced = any(key in SchedulerKeys.model_fields for key in keys)
    return misplaced or any(map(is_ours, keys)) or bool(getattr(args, "old_flags", None))


def _create_engine_config(
    original: Any, args: Any, usage_context: Any = None, *more: Any, **kwargs: Any
) -> Any:
    try:
        if isinstance(args.additional_config, str):
            args.additional_config = read_additional_config(args.additional_config)
        if not _concerns_us(args):
            return original(args, usage_context, *more, **kwargs)
        seams.check()
        switched_off()  # refuses a bad value before any weights load
        choice = _serving_device()
        line = read_line(args, choice.device, usage_context)
        launch = resolve(line)
    except (UserError, DeviceError) as error:
        if not getattr(args, "from_command_line", False):
            raise
        print(error, file=sys.stderr)
        raise SystemExit(2) from None

    config = original(apply_launch(args, line, launch), usage_context, *more, **kwargs)
    summary = summarise(line, launch)
    attach(config, launch, summary)
    table = as_table(summary | {"device": f"{choice.device.value} ({choice.reason})"})
    logger.info("ascend-serving:\n%s", table)
    for warning in launch.warnings:
        logger.warning("%s", warning)
    return config


def _serving_device() -> Choice:
    """Our choice, held against the platform that vLLM has already loaded."""
    choice = select_device()
    loaded = current_platform.device_type
    if loaded == choice.device.value:
        return choice
    if loaded == Device.NPU.value and choice.device is Device.CPU and "=" not in choice.reason:
        return Choice(Device.NPU, "vllm-ascend is loaded")
    raise DeviceError(
        f"The device should be {choice.device.value} ({choice.reason}), but vLLM loaded its "
        f"{loaded or 'empty'} platform. Launch with `ascend-serving serve`, which sets "
        "VLLM_PLUGINS to suit, or set ASCEND_SERVING_DEVICE."
    )


def validate_request(vllm_config: Any, params: Any) -> None:
    launch = launch_of(vllm_config)
    if launch is None or not getattr(params, "extra_args", None):
        return
    keys = read_request_keys(params.extra_args)
    policy = launch.policy
    effective = {
        "ttft_ms": policy is not None and policy.order is OrderName.DEADLINE,
        "tpot_ms": policy is not None and policy.chunking,
    }
    for name in keys.model_fields_set:
        if not effective.get(name):
            logger.warning_once("vllm_xargs.%s has no effect with this launch line.", name)
