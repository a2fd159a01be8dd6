"""The parts of vLLM's command line that our commands build on."""

import argparse
import functools
import re
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ascend_serving.engine.compat.symbol import Symbol
from ascend_serving.engine.compat.versions import is_tested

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
PREFILL_INTERVAL = Symbol("vllm.config:SchedulerConfig.prefill_schedule_interval", since="0.30")
INTERVAL_ON_ONE_RANK = Symbol(
    "vllm.v1.engine.core:EngineCore.prefill_schedule_interval", since="0.35"
)
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
PREFILL_HOLD = Symbol("vllm.config:SchedulerConfig.enable_prefill_hold", since="0.36")
COLLECT_STATE = Symbol(f"{_SCHEDULER}.collect_dp_state(self)", since="0.36")
UPDATE_STATE = Symbol(
    f"{_SCHEDULER}.update_dp_state(self, scheduler_states, all_idle=)", since="0.36"
)


def holds_prefill(config: Any) -> bool:
    return PREFILL_HOLD.read(config.scheduler_config, False)


def share_prefill_hold(schedulers: list[Any], all_idle: bool) -> bool:
    """What the engines of ranks in lock-step do after each step. False if they hold no prefill."""
    if not holds_prefill(schedulers[0].vllm_config):
        return False
    states = [scheduler.collect_dp_state() for scheduler in schedulers]
    for scheduler in schedulers:
        scheduler.update_dp_state(states, all_idle=all_idle)
    return True


def keeps_cadence(scheduler: Any) -> bool:
    """vLLM lifts its prefill interval while it cannot keep up."""
    return not scheduler.prefill_capacity_bound


def has_prefill_interval(ranks: int) -> bool:
    """vLLM 0.30 has the option, but applies it only to ranks in lock-step."""
    return PREFILL_INTERVAL.exists and (ranks > 1 or INTERVAL_ON_ONE_RANK.exists)


def prefill_interval(config: Any) -> int:
    """The engine lets prefill into one step in this many, by an argument to `schedule`."""
    return PREFILL_INTERVAL.read(config.scheduler_config, 1)


def flag_actions(parser: argparse.ArgumentParser) -> dict[str, Any]:
    """The argparse action behind each of a parser's flags."""
    return parser._option_string_actions


def flags_in_source() -> set[str] | None:
    """Every flag of `vllm serve`, and a few more, read from vLLM's source without importing it.

    None where flags may come from elsewhere: an untested vLLM, or a plugin that we do not know.
    """
    if not _source_has_every_flag():
        return None
    frontends = _source("entrypoints/*/cli_args.py")
    # The front end makes a flag of each field of its dataclasses.
    fields = re.findall(r"^    (\w+): ", frontends, re.MULTILINE)
    written = re.findall(r'"--([\w-]+)"', _source("engine/arg_utils.py") + frontends)
    names = {name.replace("_", "-") for name in (*written, *fields, "help")}
    # vLLM 0.35 pairs each --enable-x with a --disable-x, and the reverse.
    pairs = (("enable-", "disable-"), ("disable-", "enable-"))
    names |= {name.replace(a, b, 1) for name in names for a, b in pairs if name.startswith(a)}
    return {prefix + name for name in names for prefix in ("--", "--no-")}


def values_in_source() -> dict[str, type | tuple[str, ...]]:
    """For each engine flag with a plain annotation: `float` for a number, or else its words."""
    if not _source_has_every_flag():
        return {}
    arguments, configs = _source("engine/arg_utils.py"), _source("config/*.py")
    words = {
        alias: tuple(re.findall(r'"([^"]*)"', body))
        for alias, body in re.findall(r'^(\w+) = Literal\[((?:\s*"[^"]*",?)+)\s*\]$', configs, re.M)
    }
    # These flags take their whole definition from the field.
    plain = re.findall(r'"--([\w-]+)",(?:\s*"-\w+",)?\s*\*\*\w+_kwargs\["\w+"\],?\s*\)', arguments)
    fields = dict(re.findall(r"^    (\w+): (\w+)(?: \| None)? = ", arguments, re.M))
    kinds: dict[str, type | tuple[str, ...]] = {**words, "int": float, "float": float}
    annotations = {f"--{flag}": fields.get(flag.replace("-", "_")) for flag in plain}
    return {flag: kinds[name] for flag, name in annotations.items() if name in kinds}


@functools.cache
def _source_has_every_flag() -> bool:
    points = metadata.entry_points()
    owners = {p.module.split(".")[0] for group in _PLUGINS for p in points.select(group=group)}
    return is_tested() and owners <= _PLUGINS_WITHOUT_FLAGS


def _source(pattern: str) -> str:
    spec = find_spec("vllm")
    assert spec and spec.origin
    return "".join(path.read_text("utf-8") for path in Path(spec.origin).parent.glob(pattern))
