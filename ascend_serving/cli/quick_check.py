"""Refuse what is plainly wrong in a launch line, without the ten seconds that vLLM's import takes.

This never accepts a line. Whatever it cannot be sure of is left to the full check.
"""

import argparse
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ascend_serving.cli.flags import NO_MODEL, OLD_FLAGS
from ascend_serving.config.errors import LaunchError, nearest

_CONFIG = "--additional-config"
_LENGTH, _BUDGET, _SEATS = "--max-model-len", "--max-num-batched-tokens", "--max-num-seqs"
# Beside those that vLLM's source shows to be numbers.
_NUMBERS = (_BUDGET, _SEATS, "--gpu-memory-utilization", "--port")
_NUMBER_WORDS = ("None", "auto", "inf", "nan")
_CACHING = {
    "--enable-prefix-caching": True,
    "--no-enable-prefix-caching": False,
    "--disable-prefix-caching": False,
}
_WORDS = {"--kv-cache-dtype": "auto", "--scheduling-policy": "fcfs"}  # with their defaults
_POLICIES = ("fcfs", "priority", "wfq")
# With these, the rules depend on more than we read here.
_BEYOND_US = ("--config", "--kv-transfer-config", "--kv-offloading-size", "--scheduler-cls")

# Each flag, with the word after it unless that is a flag too.
Flags = dict[str, str | None]


def refuse_flags_quickly(line: list[str], parser: argparse.ArgumentParser) -> dict[str, Any] | None:
    """Misspelt flags and faults in our keys. Returns --additional-config, if it could be read."""
    from ascend_serving.config.modelarts.retired import without_retired
    from ascend_serving.config.schema import read_our_keys
    from ascend_serving.config.sources.files import read_additional_config

    flags = _read_flags(line)
    if problems := [*_unknown_flags(flags, parser), *_bad_values(flags)]:
        raise LaunchError(*problems)
    if any(flag.startswith(f"{_CONFIG}.") for flag in flags):
        return None
    text = flags.get(_CONFIG) or "{}"
    if text.startswith("@/") and os.access(text[1:], os.F_OK) and not Path(text[1:]).is_file():
        return None  # a pipe can be read only once
    config = read_additional_config(text)
    read_our_keys(without_retired(config))
    return config


def refuse_launch_quickly(line: list[str], parser: argparse.ArgumentParser) -> None:
    """Also the model's name, the keys file, and the rules that need no fact of the model."""
    from ascend_serving.config.sources.api_keys import read_tenant_keys
    from ascend_serving.config.sources.model import prepare_modelscope, require_folder

    flags = _read_flags(line)
    if "--help" in flags:
        return
    config = refuse_flags_quickly(line, parser)
    if not line:
        raise LaunchError(NO_MODEL)
    prepare_modelscope()
    require_folder(flags.get("--model") or "" if line[0].startswith("-") else line[0])
    tenants = tuple(dict.fromkeys(read_tenant_keys().values()))
    if config is not None and _is_plain(flags):
        _apply_rules(flags, config, tenants)


def _read_flags(line: list[str]) -> Flags:
    flags: Flags = {}
    for word, following in zip(line, [*line[1:], "--"], strict=False):
        name, has_value, value = word.partition("=")
        if re.fullmatch(r"--\w\S*", name):
            flag, dot, keys = name.partition(".")
            after = None if following.startswith("--") else following
            name = flag.replace("_", "-") + dot + keys
            flags.pop(name, None)  # the last one counts, so keep them in that order
            flags[name] = value if has_value else after
    return flags


def _unknown_flags(flags: Flags, parser: argparse.ArgumentParser) -> Iterator[str]:
    from ascend_serving.engine.compat.commands import flag_actions, flags_in_source

    if not flags or (in_vllm := flags_in_source()) is None:
        return
    known = {*in_vllm, *OLD_FLAGS}
    for flag in dict.fromkeys(flag.partition(".")[0] for flag in flags):
        if not any(name.startswith(flag) for name in known):  # argparse takes abbreviations
            match = nearest(flag, sorted({*known, *flag_actions(parser)}), cutoff=0.8)
            fix = f"Did you mean {match}?" if match else "Search the flags with --help=WORD."
            yield f"unrecognized arguments: {flag}. {fix}"


def _bad_values(flags: Flags) -> Iterator[str]:
    from ascend_serving.engine.compat.commands import values_in_source

    given = {flag: value for flag, value in flags.items() if value}
    kinds = (values_in_source() if given else {}) | dict.fromkeys(_NUMBERS, float)
    kinds["--scheduling-policy"] = _POLICIES
    for flag, value in given.items():
        kind = kinds.get(flag)
        if kind is float and not re.search(r"\d", value) and value not in _NUMBER_WORDS:
            yield f"{flag} is {value!r}. Give a number."
        elif isinstance(kind, tuple) and value.lower() not in map(str.lower, (*kind, "None")):
            yield f"{flag} is {value!r}. Give one of {', '.join(kind)}."
        elif flag.endswith("-config") and flag != _CONFIG and value.startswith("{"):
            yield from _not_json(flag, value)


def _not_json(flag: str, text: str) -> Iterator[str]:
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        yield f"{flag} is not valid JSON: {error}. Use double quotes inside, and single outside."


def _is_plain(flags: Flags) -> bool:
    """Whether the rules would say just what the full check says."""
    read = (_CONFIG, _LENGTH, _BUDGET, _SEATS, *_BEYOND_US, *OLD_FLAGS, *_WORDS, *_CACHING)
    names = [flag.partition(".")[0] for flag in flags]
    return (
        not any(name in _BEYOND_US for name in names)
        and not any(full.startswith(name) for name in names if name not in read for full in read)
        and all((flags.get(flag, "1") or "").isdecimal() for flag in (_LENGTH, _BUDGET, _SEATS))
        # The fix for a bad budget depends on the model's length.
        and (_LENGTH in flags or _BUDGET not in flags)
    )


def _apply_rules(flags: Flags, config: dict[str, Any], tenants: tuple[str, ...]) -> None:
    from ascend_serving.config.launch.line import LaunchLine, Model
    from ascend_serving.config.launch.resolve import resolve
    from ascend_serving.ops.device import Device

    length, budget, seats = (int(flags.get(flag) or 0) for flag in (_LENGTH, _BUDGET, _SEATS))
    caching = [_CACHING[flag] for flag in flags if flag in _CACHING]
    dtype, policy = (flags.get(flag) or default for flag, default in _WORDS.items())
    resolve(
        LaunchLine(
            model=Model("the model", "", max_length=length or 1),
            device=Device.CPU,  # no rule refuses on one device what it accepts on another
            additional_config=config,
            default_budget=1,
            default_seats=1,
            budget=budget or None,
            seats=seats or None,
            prefix_caching=caching[-1] if caching else None,
            kv_cache_dtype=dtype,
            scheduling_policy=policy.lower() if policy.lower() in _POLICIES else "fcfs",
            old_flags={flag: flags[flag] for flag in OLD_FLAGS if flags.get(flag)},
            key_tenants=tenants,
        )
    )
