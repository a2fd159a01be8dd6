"""Wrap the vLLM methods that every launch passes through, from a command or from Python."""

import argparse
import contextlib
import copy
import json
import os
import signal
import sys
import threading
from collections.abc import Iterable
from contextvars import ContextVar
from itertools import pairwise
from pathlib import Path
from typing import Any

from vllm.platforms import current_platform

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.notices import stray_keys
from ascend_serving.config.modelarts import ascend_keys
from ascend_serving.config.schema import SCHEDULER, is_ours
from ascend_serving.config.sources.api_keys import has_tenant_keys, read_tenant_keys
from ascend_serving.config.sources.emulation import emulated_device
from ascend_serving.config.sources.files import FromFile, read_additional_config, read_data
from ascend_serving.config.sources.request_log import check_request_log, request_log_path
from ascend_serving.engine.compat import ascend, ascend_recompute, check, hub, server, versions
from ascend_serving.engine.compat import launch as compat
from ascend_serving.engine.launch.resolved import keeps_tenants_apart
from ascend_serving.engine.log import logger
from ascend_serving.engine.plugin import cpu_platform
from ascend_serving.errors import UserError
from ascend_serving.ops.device import Device, DeviceError, select_device

MIDDLEWARE = "ascend_serving.server.middleware.Middleware"
OLD_FLAGS = ("preemption_mode", "swap_space", "num_scheduler_steps", "priority_weights")
# Set by `ascend_serving.LLM`, since vLLM's constructor builds the arguments itself.
old_keywords: ContextVar[dict[str, Any] | None] = ContextVar("old_keywords", default=None)
# What `--config` gave for our keys, by its JSON text, so that a reload finds the file.
_from_files: dict[str, FromFile] = {}


def install() -> None:
    hub.install()
    compat.ADD_CLI_ARGS.wrap(_add_cli_args)
    compat.LOAD_CONFIG_FILE.wrap(_load_config_file)
    compat.FROM_CLI_ARGS.wrap(_from_cli_args)
    compat.CREATE_ENGINE_CONFIG.wrap(_create_engine_config)
    compat.CREATE_ENGINE_CONFIG.wrap(_keep_answers_apart)
    ascend_recompute.install()
    # A plain launch must start on any vLLM. The check refuses one that needs what is missing.
    with contextlib.suppress(ImportError):
        _hook_requests_and_workers()


def _hook_requests_and_workers() -> None:
    from ascend_serving.engine.inputs import guards
    from ascend_serving.engine.kv import cache_size
    from ascend_serving.engine.scheduling import observer
    from ascend_serving.engine.worker import hooks as worker

    for module in (guards, worker, cache_size, observer):
        module.install()


def _add_cli_args(original: Any, parser: Any, *args: Any, **kwargs: Any) -> Any:
    if current_platform.is_unspecified():  # vLLM would fail next, without the cause
        try:
            select_device()
        except DeviceError as error:
            parser.exit(2, f"{error}\n")
    parser = original(parser, *args, **kwargs)
    compat.option(parser, "--additional-config").type = _additional_config
    return parser


def _additional_config(value: str) -> dict[str, Any]:
    try:
        return _from_files.get(value) or read_additional_config(value)
    except LaunchError as error:
        raise argparse.ArgumentTypeError(" ".join(error.problems)) from None


def _load_config_file(
    original: Any, parser: Any, file_path: str, *args: Any, **kwargs: Any
) -> list[str]:
    """vLLM's reader of `--config` takes the tenant 010 for 8, so read our keys there again."""
    words: list[str] = original(parser, file_path, *args, **kwargs)
    for place, (flag, value) in enumerate(pairwise(words), 1):
        if flag.replace("_", "-") == "--additional-config" and SCHEDULER in value:
            key = flag.removeprefix("--")
            try:
                config = read_data(Path(file_path), "Check --config.")[key]
            except LaunchError as error:
                parser.error(" ".join(error.problems))
            if isinstance(config, dict):
                words[place] = json.dumps(config)
                _from_files[words[place]] = FromFile(config, Path(file_path), key)
    return words


def _from_cli_args(
    original: Any, cls: type, namespace: argparse.Namespace, *more: Any, **kwargs: Any
) -> Any:
    try:
        args = original(cls, namespace, *more, **kwargs)
    except (OSError, ValueError) as error:  # offline, vLLM looks the model up here
        if getattr(namespace, "our_command", False):
            from ascend_serving.engine.launch.checkpoint import cannot_set_up

            raise cannot_set_up(namespace.model, error) from None
        raise
    args.from_command_line = True
    args.our_command = getattr(namespace, "our_command", False)
    args.old_flags = _as_flags(vars(namespace))
    args.chat_settings = tuple(
        getattr(namespace, name, None) for name in ("chat_template", "default_chat_template_kwargs")
    )
    # vLLM reads this list later, when it builds the app.
    middleware = getattr(namespace, "middleware", None)
    # This variable is ModelArts' own, so it must not change a plain `vllm serve`.
    watches_npu = args.our_command and "NPU_STATUS_FILE_PATH" in os.environ
    # vLLM's own check of the key leaves /invocations and /tokenize open.
    guards = args.our_command and (namespace.api_key or os.environ.get("VLLM_API_KEY"))
    wanted = guards or _concerns_us(args) or has_tenant_keys() or request_log_path() or watches_npu
    args.has_middleware = middleware is not None and bool(wanted)
    if middleware is not None and wanted and MIDDLEWARE not in middleware:
        namespace.middleware = [*middleware, server.LoadsPlugins(MIDDLEWARE)]
        # SIGHUP asks the API process to reload. Every other process inherits this, and survives it.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            server.route_signals()
    args.grpc = getattr(namespace, "grpc", False)
    return args


def _as_flags(values: dict[str, Any]) -> dict[str, Any]:
    return {
        "--" + name.replace("_", "-"): value
        for name in OLD_FLAGS
        if (value := values.get(name)) is not None
    }


def _top_level(args: Any) -> dict[str, Any]:
    return args.additional_config if isinstance(args.additional_config, dict) else {}


def _concerns_us(args: Any) -> bool:
    old = getattr(args, "old_flags", None) or args.scheduling_policy == "wfq"
    return any(map(is_ours, _top_level(args))) or bool(old or emulated_device())


def check_keys(args: Any) -> None:
    if not read_tenant_keys():
        return
    others = {
        "--grpc": getattr(args, "grpc", False),
        "VLLM_USE_RUST_FRONTEND": os.environ.get("VLLM_USE_RUST_FRONTEND", "0").strip() != "0",
    }
    if chosen := [name for name, given in others.items() if given]:
        raise LaunchError(
            f"Tenants' API keys guard only the Python HTTP server, and {chosen[0]} selects "
            "another. Remove it."
        )


def _create_engine_config(
    original: Any, args: Any, usage_context: Any = None, *more: Any, **kwargs: Any
) -> Any:
    if warning := versions.untested_warning():
        logger.warning_once("%s", warning)
    if keywords := old_keywords.get():
        args.old_flags = _as_flags(keywords)
    try:
        check_keys(args)
        if isinstance(args.additional_config, str):
            args.additional_config = read_additional_config(args.additional_config)
        check_request_log()
        has_middleware = getattr(args, "has_middleware", False)
        if _concerns_us(args) or has_middleware:
            _check_vllm(serves_http=has_middleware and args.from_command_line)
        if _concerns_us(args):
            # Imported after the check, which names what is missing instead of an ImportError.
            from ascend_serving.engine.launch.configure import configure

            return configure(
                args, usage_context, lambda ours: original(ours, usage_context, *more, **kwargs)
            )
    except (UserError, DeviceError) as error:
        if not getattr(args, "from_command_line", False):
            raise
        print(error, file=sys.stderr)
        raise SystemExit(2) from None
    for warning in _plain_warnings(args, usage_context):
        logger.warning("%s", warning)
    if unused := ascend.rejected(ascend_keys.keys_without_effect(_top_level(args))):
        args = copy.copy(args)
        args.additional_config = ascend_keys.without(args.additional_config, unused)
    return original(args, usage_context, *more, **kwargs)


def _keep_answers_apart(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Suffix decoding drafts from others' answers, and a client can tell when a draft is right."""
    config = original(*args, **kwargs)
    if config.speculative_config and keeps_tenants_apart(config):
        config.speculative_config.suffix_decoding_max_cached_requests = 0
    return config


def _plain_warnings(args: Any, usage_context: Any) -> Iterable[str]:
    """A line without our keys stays as it is, but our server warns of it as `check` does."""
    ours = getattr(args, "our_command", False) and args.from_command_line
    if ours and versions.is_tested():  # another vLLM may lack what reads the line
        from ascend_serving.config.launch.resolve import resolve
        from ascend_serving.engine.launch.arguments import read_line

        with contextlib.suppress(UserError, DeviceError):  # only vLLM may refuse such a line
            return resolve(read_line(args, select_device().device, usage_context)).warnings
    return stray_keys(_top_level(args))


def _check_vllm(serves_http: bool) -> None:
    # vllm-ascend rebinds vLLM's scheduler here, and the check imports its subclasses.
    current_platform.pre_register_and_update()
    used = {
        check.Part.ENGINE: True,
        check.Part.SERVER: serves_http,
        check.Part.ASCEND: current_platform.device_type == Device.NPU.value,
        check.Part.EMULATION: bool(emulated_device()),
        # The worker checks this too, but only after the engine has started.
        check.Part.CPU: not (versions.is_tested() or emulated_device()) and bool(cpu_platform()),
    }
    check.require([part for part, is_used in used.items() if is_used])
