"""Who goes first: the policy and the tenants, from the keys and from the flags."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.line import LaunchLine
from ascend_serving.config.schema import SCHEDULER, SchedulerKeys, Slo
from ascend_serving.config.schema import Tenant as TenantKeys
from ascend_serving.scheduler.job import NO_TARGET, Target
from ascend_serving.scheduler.settings import PolicyName, Tenant

WEIGHTS = "--priority-weights"
MAX_TTFT_FACTOR = 10
_PAIR = re.compile(r"\s*(.{1,256}?)\s*[:=\uff1a]\s*(\d+\.?\d*|\.\d+)\s*")


def policy_name(line: LaunchLine, keys: SchedulerKeys) -> PolicyName:
    ranked = any(tenant.priority for tenant in keys.tenants.values())
    if ranked and line.scheduling_policy == "fcfs":
        return keys.policy or PolicyName.PRIORITY
    return keys.policy or PolicyName(line.scheduling_policy)


def target_of(slo: Slo | None) -> Target:
    if slo is None:
        return NO_TARGET
    longest = slo.max_ttft_ms or MAX_TTFT_FACTOR * slo.ttft_ms
    return Target(slo.ttft_ms / 1000, slo.tpot_ms / 1000, longest / 1000, slo.attainment)


def slo_of(target: Target) -> dict[str, float] | None:
    times = {"ttft_ms": target.ttft, "tpot_ms": target.tpot, "max_ttft_ms": target.max_ttft}
    keys = {key: round(seconds * 1000, 6) for key, seconds in times.items()}
    return None if target == NO_TARGET else keys | {"attainment": target.attainment}


def max_gap_of(slo: Slo | None) -> float:
    return slo.itl_ms / 1000 if slo and slo.itl_ms else math.inf


def has_slo(keys: SchedulerKeys) -> bool:
    return bool(keys.slo) or any(tenant.slo for tenant in keys.tenants.values())


def class_problems(line: LaunchLine, keys: SchedulerKeys) -> Iterator[str]:
    if keys.policy and line.scheduling_policy not in ("fcfs", keys.policy):
        yield (
            f"--scheduling-policy is {line.scheduling_policy} but {SCHEDULER}.policy is "
            f"{keys.policy.value}. Keep one of them."
        )
    for name, tenant in keys.tenants.items():
        usual, most = _urgencies(keys, tenant)
        if tenant.priority is not None and usual > most:
            yield (
                f"The priority of the tenant {name} is more urgent than its max_priority, "
                f"with priority_order {keys.priority_order}. Change one of them."
            )
    try:
        weights = _weights(line.old_flags.get(WEIGHTS))
    except LaunchError as error:
        yield from error.problems
        return
    for name, tenant in keys.tenants.items():
        if (
            "weight" in tenant.model_fields_set
            and weights.get(name, tenant.weight) != tenant.weight
        ):
            yield f"{WEIGHTS} and tenants give {name} different weights. Keep one of them."


def read_tenants(line: LaunchLine, keys: SchedulerKeys) -> dict[str, Tenant]:
    weights = _weights(line.old_flags.get(WEIGHTS))
    # A tenant that has only a weight is otherwise like everyone else.
    sections = dict.fromkeys(weights, keys.tenants.get("*", TenantKeys())) | keys.tenants
    return {
        name: Tenant(
            weight=weights.get(name, section.weight),
            max_running=section.max_running or math.inf,
            max_queued=section.max_queued or math.inf,
            target=target_of(section.slo) if section.slo else None,
            max_gap=max_gap_of(section.slo),
            urgency=_urgencies(keys, section)[0],
            max_urgency=_urgencies(keys, section)[1],
            background=section.background,
            max_wait=section.max_wait_ms / 1000 if section.max_wait_ms else None,
            tokens_per_minute=section.tokens_per_minute or math.inf,
        )
        for name, section in sections.items()
    }


def _urgencies(keys: SchedulerKeys, tenant: TenantKeys) -> tuple[int, int]:
    """The tenant's default urgency, and the highest that a request with its key may ask for."""
    sign = 1 if keys.priority_order == "higher_first" else -1
    usual = sign * (tenant.priority or 0)
    return usual, usual if tenant.max_priority is None else sign * tenant.max_priority


def _weights(given: Any) -> dict[str, float]:
    if isinstance(given, Mapping):
        given = ",".join(f"{name}:{weight}" for name, weight in given.items())
    weights = {}
    for part in filter(str.strip, re.split("[,;\uff0c]", str(given or ""))):
        pair = _PAIR.fullmatch(part)
        if not pair or not 0 < float(pair[2]) < math.inf or pair[1] in weights:
            raise LaunchError(
                f"{WEIGHTS} has {part[:60]!r}. Give each name once, with a weight above 0, as in "
                "user_a:3,user_b:1."
            )
        weights[pair[1]] = float(pair[2])
    return weights
