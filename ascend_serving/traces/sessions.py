"""A trace as sessions, in which a client sends each turn only once the last has ended."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ascend_serving.errors import UserError
from ascend_serving.traces.prefixes import PrefixWriter
from ascend_serving.traces.trace import Trace

MAX_PAUSE = 300.0  # a client that is away for longer is hardly a user any more
_MOST_REQUESTS = 200_000  # far more than any run sends
Thread = list[int]  # rows of the trace, one after the other
Stage = list[Thread]  # side by side: the main agent's one turn, or its sub-agents


class Turn(NamedTuple):
    conversation: int
    agent: int  # 0 for the main one
    pause: float  # since the turn before it ended
    prompt: int
    output: int
    calls_tool: bool
    ids: Sequence[int]


def trace_of_turns(turns: Iterable[Turn], block: int) -> Trace:
    """Such sessions share no clock, so the arrivals give only their order."""
    prefixes, rows = PrefixWriter(), []
    for turn in turns:
        prefixes.add(turn.ids)
        rows.append(turn[:-1])
    labels = dict(zip(Turn._fields, map(list, zip(*rows, strict=True)), strict=False))
    prompts, outputs = (np.maximum(1, labels.pop(name)) for name in ("prompt", "output"))
    order = np.arange(len(rows))
    return Trace(order.astype(float), prompts, outputs, prefixes.in_order(order), block, labels)


def has_clock(trace: Trace) -> bool:
    return "pause" not in trace.labels


@dataclass(frozen=True)
class Sessions:
    trace: Trace
    scripts: list[list[Stage]]
    pauses: list[float]  # by row

    @classmethod
    def of(cls, trace: Trace, context: float, max_pause: float = MAX_PAUSE) -> "Sessions":
        """A session ends before its first turn that is longer than the model's `context`."""
        trace = trace.window(0, _MOST_REQUESTS)
        if has_clock(trace):
            conversations, pauses = zip(*_inferred(trace), strict=True)
        else:
            conversations, pauses = trace.labels["conversation"], trace.labels["pause"]
        scripts: dict[Any, list[Stage]] = {}
        threads: dict[tuple[Any, int], Thread] = {}
        cut = set()
        for row, name in enumerate(conversations):
            if name in cut or trace.prompts[row] + trace.outputs[row] > context:
                cut.add(name)
                continue
            stages, agent = scripts.setdefault(name, []), trace.label("agent", row)
            if not agent:
                stages.append([[row]])
            elif (name, agent) in threads:
                threads[name, agent].append(row)
            else:
                if not (stages and trace.label("agent", stages[-1][0][0])):
                    stages.append([])
                stages[-1].append(threads.setdefault((name, agent), [row]))
        if not scripts:
            raise UserError(
                f"Every session starts with over {context:,} tokens. Raise --max-model-len, or "
                "give --prompt-scale."
            )
        return cls(trace, list(scripts.values()), np.clip(pauses, 0, max_pause).tolist())

    @property
    def rows(self) -> list[int]:
        return [row for script in self.scripts for stage in script for t in stage for row in t]

    def describe(self) -> str:
        rows, calls_tool = self.rows, self.trace.labels.get("calls_tool")
        text = f"{len(self.scripts):,} sessions with {len(rows):,} of the trace's turns"
        if len(rows) < len(self.trace):
            text += f". The other {len(self.trace) - len(rows):,} outgrow --max-model-len"
        if calls_tool:
            text += f". {np.mean([calls_tool[row] for row in rows]):.0%} end in a tool call"
        return f"{text}. The mean pause is {np.mean([self.pauses[row] for row in rows]):.3g} s"


def _inferred(trace: Trace) -> Iterator[tuple[Any, float]]:
    """Each request's session and pause. One with no name continues the prompt that it extends."""
    seen: set[int] = set()
    tips: dict[int, tuple[int, int]] = {}  # by a prompt's last block: its session, and its length
    ended: dict[Any, float] = {}
    for row, (arrival, length) in enumerate(zip(trace.arrivals, trace.prompts, strict=True)):
        ids = trace.prefixes[row][: length // trace.prefix_block] if trace.prefixes else []
        name = trace.label("session", row)
        if name is None:
            extended = (id_ for id_ in reversed(ids) if id_ in tips and tips[id_][1] < len(ids))
            name = row if (tip := next(extended, None)) is None else tips.pop(tip)[0]
            # A block that others had before, as of a system prompt, marks no one session.
            if ids and ids[-1] not in seen:
                tips[ids[-1]] = name, len(ids)
            seen.update(ids)
        session = trace.label("tenant", row), name
        yield session, arrival - ended.get(session, arrival)
        ended[session] = arrival + (trace.label("seconds", row) or 0)
