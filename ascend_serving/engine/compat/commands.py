"""The parts of vLLM's command line that our commands build on."""

import argparse
import re
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ascend_serving.engine.compat.check import untested_warning
from ascend_serving.engine.compat.symbol import Symbol

_PLUGINS = ("vllm.general_plugins", "vllm.platform_plugins")
_PLUGINS_WITHOUT_FLAGS = {"vllm", "vllm_ascend", "ascend_serving"}

MAKE_ARG_PARSER = Symbol(
    "vllm.entrypoints.common.cli_args:make_arg_parser(parser)",
    "vllm.entrypoints.launchers.cli_args:make_arg_parser(parser)",
    "vllm.entrypoints.openai.cli_args:make_arg_parser(parser)",
)
VALIDATE_SERVE_ARGS = Symbol(
    "vllm.entrypoints.common.cli_args:validate_parsed_serve_args(args)",
    "vllm.entrypoints.launchers.cli_args:validate_parsed_serve_args(args)",
    "vllm.entrypoints.openai.cli_args:validate_parsed_serve_args(args)",
)
PREFILL_INTERVAL = Symbol("vllm.config:SchedulerConfig.prefill_schedule_interval", optional=True)


def prefill_interval(config: Any) -> int:
    """The engine lets prefill into one step in this many, by an argument to `schedule`."""
    return config.scheduler_config.prefill_schedule_interval if PREFILL_INTERVAL.exists else 1


def flag_actions(parser: argparse.ArgumentParser) -> dict[str, Any]:
    """The argparse action behind each of a parser's flags."""
    return parser._option_string_actions


def flags_in_source() -> set[str] | None:
    """Every flag of `vllm serve`, and a few more, read from vLLM's source without importing it.

    None where flags may come from elsewhere: an untested vLLM, or a plugin that we do not know.
    """
    points = metadata.entry_points()
    owners = {p.module.split(".")[0] for group in _PLUGINS for p in points.select(group=group)}
    if untested_warning() or not owners <= _PLUGINS_WITHOUT_FLAGS:
        return None
    spec = find_spec("vllm")
    assert spec and spec.origin
    root = Path(spec.origin).parent
    frontends = [path.read_text("utf-8") for path in root.glob("entrypoints/*/cli_args.py")]
    source = "".join([(root / "engine/arg_utils.py").read_text("utf-8"), *frontends])
    # The front end makes a flag of each field of its dataclasses.
    fields = re.findall(r"^    (\w+): ", "".join(frontends), re.MULTILINE)
    names = {*re.findall(r'"--([\w-]+)"', source), *fields, "help"}
    return {prefix + name.replace("_", "-") for name in names for prefix in ("--", "--no-")}
