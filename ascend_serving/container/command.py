"""The container's launch line: flags first, then variables, then what the machine shows."""

import argparse
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ascend_serving.cli.serve import DRAIN_SECONDS
from ascend_serving.errors import UserError

MODEL_FOLDER = "/home/mind/model"
DEVICE_FILES = Path("/dev")
# Each stands for the flag of the same name.
VARIABLES = (
    "ADDITIONAL_CONFIG",
    "MAX_MODEL_LEN",
    "MAX_NUM_BATCHED_TOKENS",
    "MAX_NUM_SEQS",
    "PORT",
    "SERVED_MODEL_NAME",
    "TENSOR_PARALLEL_SIZE",
)
_CARDS = {
    "npu": ("ASCEND_RT_VISIBLE_DEVICES", "davinci[0-9]*"),
    "cuda": ("CUDA_VISIBLE_DEVICES", "nvidia[0-9]*"),
}
# The flags that say how the cards are divided, with their short forms.
_LAYOUT = {
    "nnodes": "-n",
    "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp",
    "data_parallel_size": "-dp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_rank": "-dpn",
}
_DEEPEST = 4  # a Hugging Face cache keeps a model at hub/NAME/snapshots/REVISION


@dataclass(frozen=True)
class ServeLine:
    words: list[str]
    drain: float


def serve_line(flags: list[str], environment: Mapping[str, str]) -> ServeLine:
    try:
        extra = shlex.split(environment.get("SERVE_ARGS", ""))
    except ValueError as error:
        raise UserError(
            f"SERVE_ARGS cannot be split: {error}. Quote it as a shell would."
        ) from None
    named = flags[:1] if flags and not flags[0].startswith("-") else []
    flags = [*extra, *flags[len(named) :]]
    given = _read(flags)

    # A flag that we add would overrule the file.
    in_file = _read(_flags_in(given.config) if given.config else [])
    usual = {"host": "0.0.0.0", "port": "8080"}
    defaults = {name: value for name, value in usual.items() if getattr(in_file, name) is None}
    defaults |= {name.lower(): environment[name] for name in VARIABLES if environment.get(name)}
    if not (given.config or given.tensor_parallel_size or "tensor_parallel_size" in defaults):
        defaults["tensor_parallel_size"] = str(_tensor_size(given, _cards(environment)))
    added = [
        word
        for name, value in defaults.items()
        if getattr(given, name) is None
        for word in ("--" + name.replace("_", "-"), value)
    ]
    if not named and not given.model:
        named = [str(find_model(Path(environment.get("MODEL_PATH") or MODEL_FOLDER)))]
    drains = given.shutdown_timeout, in_file.shutdown_timeout, DRAIN_SECONDS
    return ServeLine([*named, *added, *flags], next(s for s in drains if s is not None))


def _flags_in(config: str) -> list[str]:
    try:
        values = dict(yaml.safe_load(Path(config).read_bytes()))
    except (OSError, TypeError, ValueError, yaml.YAMLError):
        return []  # the server will say what is wrong with it
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def _read(flags: list[str]) -> argparse.Namespace:
    """Only the flags that matter here. vLLM's parser would take seconds to import."""
    parser = argparse.ArgumentParser(prog="entrypoint", add_help=False, allow_abbrev=False)

    def add(name: str, *short: str, **keywords: Any) -> None:
        spellings = dict.fromkeys(["--" + name.replace("_", "-"), "--" + name, *short])
        parser.add_argument(*spellings, **keywords)

    for name in ("host", "model", "config", *map(str.lower, VARIABLES)):
        add(name, *["-tp"] * (name == "tensor_parallel_size"))
    for name, short in _LAYOUT.items():
        add(name, short, type=int)
    add("shutdown_timeout", type=int)
    # argparse would read -dpa as -dp with the value "a".
    read = ("-tp", *_LAYOUT.values())
    flags = [f for f in flags if not (m := re.match(r"-[a-z]+", f)) or m[0] in read]
    return parser.parse_known_args(flags)[0]


def _tensor_size(given: argparse.Namespace, cards: int) -> int:
    """The size at which the line uses every card, on nodes that are all alike."""
    nodes, stages, contexts, ranks = sizes = [
        1 if size is None else size
        for size in (
            given.nnodes,
            given.pipeline_parallel_size,
            given.prefill_context_parallel_size,
            given.data_parallel_size,
        )
    ]
    if min(sizes) < 1:
        raise UserError("A parallel size is under 1. Give 1 or more.")
    # Without --nnodes, a line that spans nodes says how many of its ranks are here.
    if nodes == 1 and given.data_parallel_size_local is not None:
        ranks = given.data_parallel_size_local
    elif nodes == 1 and given.data_parallel_rank is not None:
        ranks = 1
    if ranks < 1:
        raise UserError(
            "This node runs no rank, so its cards do not show the size of one. Give the "
            "--tensor-parallel-size of the other nodes."
        )
    return max(1, nodes * cards // (ranks * stages * contexts))


def _cards(environment: Mapping[str, str]) -> int:
    """From the device files: asking torch would load it into this process for good."""
    forced = environment.get("ASCEND_SERVING_DEVICE", "").strip().lower()
    for device, (variable, pattern) in _CARDS.items():
        if forced in ("", device) and (files := list(DEVICE_FILES.glob(pattern))):
            listed = [card for card in environment.get(variable, "").split(",") if card.strip()]
            return len(listed or files)
    return 1


def find_model(root: Path) -> Path:
    """The folder itself, or the one model nearest below it."""
    if not os.access(root, os.R_OK | os.X_OK):
        raise UserError(
            f"{root} is missing, or uid {os.getuid()} may not read it. Mount the model there, or "
            "set MODEL_PATH."
        )
    for depth in range(_DEEPEST + 1):
        found = sorted(path.parent for path in root.glob("*/" * depth + "config.json"))
        if len(found) > 1:
            listed = ", ".join(map(str, found[:5]))
            raise UserError(f"{root} holds several models: {listed}. Set MODEL_PATH to one.")
        if found:
            return found[0]
    raise UserError(f"{root} holds no config.json. Mount the model there, or set MODEL_PATH.")
