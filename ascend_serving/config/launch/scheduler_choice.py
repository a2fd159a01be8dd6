"""Which scheduler a line selects and whether it chunks, over all the spellings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ascend_serving.config.launch.line import LaunchLine
from ascend_serving.config.modelarts.ascend_keys import OtherScheduler, other_schedulers, recomputes
from ascend_serving.config.modelarts.retired import without_retired
from ascend_serving.config.schema import (
    SCHEDULER,
    TURBO,
    OurKeys,
    SchedulerKeys,
    TurboKeys,
    read_our_keys,
)

OUR_SCHEDULER = "ascend_serving.engine.scheduling.adapter.AscendScheduler"


@dataclass(frozen=True)
class SchedulerChoice:
    keys: SchedulerKeys
    ours: bool
    chunking: bool
    problems: list[str]

    @property
    def documented(self) -> bool:
        """Whether ModelArts' documented rules for chunked prefill apply."""
        return self.chunking and self.keys.constraints == "modelarts"


def choose_scheduler(line: LaunchLine, config: OurKeys) -> SchedulerChoice:
    turbo = config.ascend_turbo_graph_config or TurboKeys()
    keys, problems = _merge(config.ascend_scheduler_config, turbo.ascend_scheduler_config)

    spellings = {
        f"{SCHEDULER}.chunked_prefill_enabled": keys.chunked_prefill_enabled,
        f"{SCHEDULER}.enable_chunked_prefill": keys.enable_chunked_prefill,
        f"{TURBO}.chunked_prefill_enabled": turbo.chunked_prefill_enabled,
    }
    given = {name: value for name, value in spellings.items() if value is not None}
    if len(set(given.values())) > 1:
        stated = " but ".join(f"{name} is {str(value).lower()}" for name, value in given.items())
        problems.append(f"{stated}. They are one switch: keep one of them.")

    others = list(other_schedulers(line.additional_config, line.kv_role))
    if line.scheduler_cls not in (None, OUR_SCHEDULER):
        others.append(OtherScheduler("--scheduler-cls"))
    if keys.enabled:
        problems += [
            f"{SCHEDULER}.enabled and {other.selected_by} each select a scheduler. {other.advice}"
            for other in others
        ]
    # Turbo graph mode implies our scheduler, unless the line selects the recompute scheduler.
    by_turbo = turbo.enabled and not recomputes(line.additional_config, line.kv_role)
    implied = by_turbo or line.scheduling_policy == "wfq"  # only our scheduler knows wfq
    ours = bool(implied if keys.enabled is None else keys.enabled) and not others
    return SchedulerChoice(keys, ours, ours and any(given.values()), problems)


def _merge(
    top: SchedulerKeys | None, nested: SchedulerKeys | None
) -> tuple[SchedulerKeys, list[str]]:
    if top is None or nested is None:
        return top or nested or SchedulerKeys(), []
    problems = [
        f"{SCHEDULER}.{name} and {TURBO}.{SCHEDULER}.{name} disagree. Keep one of them."
        for name in sorted(top.model_fields_set & nested.model_fields_set)
        if getattr(top, name) != getattr(nested, name)
    ]
    update = {name: getattr(nested, name) for name in nested.model_fields_set}
    return top.model_copy(update=update), problems


def read_scheduler_keys(additional_config: Mapping[str, Any]) -> SchedulerKeys:
    """The scheduler's section, top-level or nested, for a command that resolves no launch."""
    config = read_our_keys(without_retired(additional_config))
    turbo = config.ascend_turbo_graph_config or TurboKeys()
    return _merge(config.ascend_scheduler_config, turbo.ascend_scheduler_config)[0]
