"""Graph mode: whether it is on, and for which batch sizes."""

from dataclasses import dataclass, field

from ascend_serving.config.launch_line import LaunchLine
from ascend_serving.config.schema import OurKeys
from ascend_serving.ops.device import Device

_NAMES = {Device.NPU: "ACL graph", Device.CUDA: "CUDA graph"}
_MAX_DEFAULT_SIZE = 512


@dataclass(frozen=True)
class Graph:
    asked: bool = False
    name: str | None = None  # None where it runs eagerly
    sizes: tuple[int, ...] = ()  # empty where they are not ours to choose
    warnings: list[str] = field(default_factory=list)


def plan_graph(line: LaunchLine, config: OurKeys, seats: int, step_tokens: int) -> Graph:
    sections = [config.ascend_turbo_graph_config, config.torchair_graph_config]
    enabled = [section for section in sections if section and section.enabled]
    if not enabled:
        return Graph()
    if cause := _why_eager(line):
        return Graph(
            True, warnings=[f"Graph mode has no effect, and the model runs eagerly: {cause}."]
        )

    name, warnings = _NAMES[line.device], []
    if line.graph_mode_flag:
        warnings.append(f"Graph mode is {line.graph_mode_flag}, as --compilation-config says.")
    if line.graph_sizes_flag:
        warnings.append(
            "The capture sizes on the line (--compilation-config or its flags) are kept, in place "
            "of graph_batch_sizes and those derived from --max-num-seqs."
        )
        return Graph(True, name, warnings=warnings)

    asked = {size for section in enabled for size in section.graph_batch_sizes}
    if too_large := sorted(size for size in asked if size * line.decode_tokens > step_tokens):
        warnings.append(
            f"graph_batch_sizes {too_large} are not captured: a step has at most {step_tokens} "
            "tokens."
        )
    full = min(seats, step_tokens // line.decode_tokens)
    batches = {full, *asked} - {0, *too_large}
    sizes = _platform_sizes(line, seats, step_tokens) | {n * line.decode_tokens for n in batches}
    return Graph(True, name, tuple(sorted(sizes)), warnings)


def _platform_sizes(line: LaunchLine, seats: int, step_tokens: int) -> set[int]:
    """What vLLM captures by default, in tokens. `check` has no platform at hand to ask."""
    headroom = 1 if line.device is Device.NPU else 2
    most = min(seats * line.decode_tokens * headroom, _MAX_DEFAULT_SIZE, step_tokens)
    small = range(1, 33) if line.fine_graph_sizes else (1, 2, 4)
    grid = {*small, *range(8, 256, 8), *range(256, most + 1, 16), step_tokens}
    return {size for size in grid if size <= most}


def _why_eager(line: LaunchLine) -> str | None:
    if line.device is Device.CPU:
        return "the CPU has no graphs"
    if line.enforce_eager:
        return "--enforce-eager wins"
    if line.graph_mode_flag == "NONE":
        return "--compilation-config (or -O0) turns graphs off, and wins"
    if line.device is Device.NPU and line.launch_blocking:
        return "ASCEND_LAUNCH_BLOCKING=1 conflicts with it, and wins"
    return None
