"""Graph mode: whether it is on, and for which batch sizes."""

from dataclasses import dataclass, field

from ascend_serving.config.launch.line import GraphSizes, LaunchLine
from ascend_serving.config.schema import TORCHAIR, OurKeys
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
    asked = bool(enabled or line.graph_sizes) or line.graph_mode_flag not in (None, "NONE")
    if cause := _why_eager(line):
        notice = f"Graph mode has no effect, and the model runs eagerly: {cause}."
        return Graph(asked, warnings=[notice] * asked)

    name, warnings = _NAMES[line.device] if asked else None, []
    full = min(seats, step_tokens // line.decode_tokens)
    defaults = _platform_sizes(line, seats, step_tokens)
    if enabled and line.graph_mode_flag:
        warnings.append(f"Graph mode is {line.graph_mode_flag}, as --compilation-config says.")
    if enabled and line.graph_sizes:
        warnings.append(
            "The capture sizes on the line (--compilation-config or its flags) are kept, in place "
            "of graph_batch_sizes and those derived from --max-num-seqs."
        )
    if line.graph_sizes or not enabled:
        # vLLM captures graphs unasked too, but only on the NPU is a batch far slower outside them.
        if asked or line.device is Device.NPU:
            warnings += _uncaptured(line, full, _largest(line, defaults, full))
        return Graph(asked, name, warnings=warnings)

    batches = {size for section in enabled for size in section.graph_batch_sizes}
    if too_large := sorted(size for size in batches if size * line.decode_tokens > step_tokens):
        warnings.append(
            f"graph_batch_sizes {too_large} are not captured: a step has at most {step_tokens} "
            "tokens."
        )
    sizes = defaults | {n * line.decode_tokens for n in {full, *batches} - {0, *too_large}}
    return Graph(True, name, tuple(sorted(sizes)), warnings)


def _largest(line: LaunchLine, defaults: set[int], full: int) -> int:
    """The tokens of the largest graph for decodes, where vLLM's flags or defaults choose them."""
    given, tokens = line.graph_sizes or GraphSizes(), full * line.decode_tokens
    if given.largest is not None:
        largest = given.largest
    elif given.grid_end:
        largest = max(_grid(line, given.grid_end))
    elif line.captures_full_batch and tokens <= _MAX_DEFAULT_SIZE:
        largest = tokens
    else:
        largest = max(defaults)
    return min(largest, given.cap or largest)


def _uncaptured(line: LaunchLine, full: int, largest: int) -> list[str]:
    fits, tokens = largest // line.decode_tokens, full * line.decode_tokens
    if fits >= full or line.kv_role == "kv_producer":  # a prefill node has no decodes
        return []
    fix = (
        "extend the sizes on the line" if line.graph_sizes else f'set "enabled": true in {TORCHAIR}'
    )
    return [
        f"A batch of more than {fits} decodes runs outside the graphs, which can be several times "
        f"slower: the largest graph has {largest} tokens, and {full} decodes have {tokens}. To "
        f"capture them, {fix}. Or lower --max-num-seqs."
    ]


def _platform_sizes(line: LaunchLine, seats: int, step_tokens: int) -> set[int]:
    """What vLLM captures by default, in tokens. `check` has no platform at hand to ask."""
    headroom = 1 if line.device is Device.NPU else 2
    most = min(seats * line.decode_tokens * headroom, _MAX_DEFAULT_SIZE, step_tokens)
    return _grid(line, most) | ({step_tokens} if step_tokens == most else set())


def _grid(line: LaunchLine, most: int) -> set[int]:
    small = range(1, 33) if line.fine_graph_sizes else (1, 2, 4)
    return {size for size in (*small, *range(8, 256, 8), *range(256, most + 1, 16)) if size <= most}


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
