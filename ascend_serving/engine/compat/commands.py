"""The parts of vLLM's command line that our commands build on."""

import argparse
from typing import Any

from ascend_serving.engine.compat.symbol import Symbol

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
