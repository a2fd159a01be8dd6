"""Graph mode: whether it is on, and for which batch sizes."""

from dataclasses import dataclass, field

from ascend_serving.config.line import Line
from ascend_serving.config.schema import OurKeys
from ascend_serving.ops.device import Device

_NAMES = {Device.NPU: "ACL graph", Device.CUDA: "CUDA graph"}
# Of an NPU's 2048 streams, the rest are left to the runtime. Each piece of a graph takes one.
_NPU_STREAMS = 1800
_STREAMS_PER_PARALLEL_GROUP = 40
_MAX_DEFAULT_SIZE = 512


@dataclass(frozen=True)
class Graph:
    asked: bool = False
    name: str | None = None  # None where it runs eagerly
    sizes: tuple[int, ...] = ()  # empty where they are not ours to choose
    warnings: list[str] = field(default_factory=list)


def plan_graph(line: Line, config: OurKeys, seats: int, step_tokens: int) -> Graph:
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
    asked = asked - set(too_large) - {full}
    grid = {1, 2, 4, *range(8, 256, 8), *range(256, _MAX_DEFAULT_SIZE + 1, 16)}
    others = {size for size in grid if size < full} - asked

    room = _npu_size_limit(line) - 1 if line.device is Device.NPU else len(asked | others)
    kept = _thin(asked, room)
    if dropped := sorted(asked - kept):
        warnings.append(
            f"graph_batch_sizes {dropped} are not captured: the NPU's streams hold {room + 1} "
            "sizes of this model."
        )
    sizes = {full} | kept | _thin(others, room - len(kept))
    return Graph(True, name, tuple(sorted(size * line.decode_tokens for size in sizes)), warnings)


def _why_eager(line: Line) -> str | None:
    if line.device is Device.CPU:
        return "the CPU has no graphs"
    if line.enforce_eager:
        return "--enforce-eager wins"
    if line.graph_mode_flag == "NONE":
        return "--compilation-config (or -O0) turns graphs off, and wins"
    if line.device is Device.NPU and line.launch_blocking:
        return "ASCEND_LAUNCH_BLOCKING=1 conflicts with it, and wins"
    return None


def _npu_size_limit(line: Line) -> int:
    pieces = 1 if line.graph_mode_flag in ("FULL", "FULL_DECODE_ONLY") else line.model.layers + 1
    streams = _NPU_STREAMS - _STREAMS_PER_PARALLEL_GROUP * line.parallel_groups
    return max(1, streams // (pieces * (1 + 2 * line.parallel_groups)))


def _thin(sizes: set[int], count: int) -> set[int]:
    """At most `count` of the sizes, evenly spread, from the smallest up."""
    ordered = sorted(sizes)
    if count >= len(ordered):
        return sizes
    return {ordered[i * len(ordered) // count] for i in range(count)}
