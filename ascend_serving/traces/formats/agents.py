"""Agents' sessions as kv-cache-tester and AIPerf keep them: one JSON file for each session."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, count, pairwise
from typing import Annotated

import msgspec

from ascend_serving.traces.formats.columns import MAX_TOKENS, BadTrace
from ascend_serving.traces.sessions import Turn, trace_of_turns
from ascend_serving.traces.trace import Trace

Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_SESSION_SHIFT = 40  # puts the ids that are local to a session apart from all others


class _Entry(msgspec.Struct):
    """A turn, or a sub-agent with its own turns. Times are seconds."""

    t: float
    prompt: Tokens | None = msgspec.field(name="in", default=None)
    out: Tokens | None = None
    hash_ids: list[int] | None = None
    stop: str | None = None
    think_time: float | None = None
    api_time: float | None = None
    requests: "list[_Entry] | None" = None
    duration_ms: float | None = None


class _Session(msgspec.Struct):
    requests: list[_Entry]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=8192)] = 64
    hash_id_scope: str = "local"


def is_session(head: bytearray) -> bool:
    return bool(re.search(rb'^\W*\{.*?"requests"\s*:\s*\[', head, re.DOTALL))


def read_sessions(files: Iterable[tuple[str, str]]) -> Trace:
    """Each file comes as its name and its text."""
    sessions = (_parse(*file) for file in files)
    first = next(sessions)

    def turns() -> Iterator[Turn]:
        for number, (name, session) in enumerate(chain([first], sessions)):
            if session.block_size != first[1].block_size:
                raise BadTrace(f"{name} has another block_size than {first[0]}. Give them apart.")
            offset = (number + 1 << _SESSION_SHIFT) * (session.hash_id_scope.lower() != "global")
            yield from _turns(name, session.requests, number, offset, 0, count(1))

    return trace_of_turns(turns(), first[1].block_size)


def _parse(name: str, text: str) -> tuple[str, _Session]:
    try:
        session = msgspec.json.decode(text, type=_Session, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadTrace(f"{name} is not one whole session: {error}.") from None
    if not any(entry.requests != [] for entry in session.requests):
        raise BadTrace(f"{name} has no requests. Remove it.")
    return name, session


def _turns(
    name: str, entries: list[_Entry], session: int, offset: int, agent: int, agents: Iterator[int]
) -> Iterator[Turn]:
    own = [entry for entry in entries if entry.requests is None]
    following = {id(entry): after.hash_ids or [] for entry, after in pairwise(own)}
    ended, waited_for_others = None, False
    for entry in entries:
        if entry.requests is not None:
            yield from _turns(name, entry.requests, session, offset, next(agents), agents)
            ended = max(ended or 0, entry.t + (entry.duration_ms or 0) / 1000)
            waited_for_others = True
            continue
        if entry.prompt is None or entry.out is None or (ids := entry.hash_ids) is None:
            raise BadTrace(f"{name}: the turn at t={entry.t:g} needs in, out and hash_ids.")
        # Its `think_time` would count the sub-agents' turns, which are replayed too.
        pause = None if waited_for_others else entry.think_time
        if pause is None:
            pause = 0 if ended is None else entry.t - ended
        # A last block that is not full has no id, but the next turn goes on from it.
        if (after := following.get(id(entry), []))[: len(ids)] == ids:
            ids = after[: len(ids) + 1]
        calls_tool = (entry.stop or "").lower() == "tool_use"
        ids = [offset + block for block in ids]
        yield Turn(session, agent, pause, entry.prompt, entry.out, calls_tool, ids)
        ended, waited_for_others = entry.t + (entry.api_time or 0), False
