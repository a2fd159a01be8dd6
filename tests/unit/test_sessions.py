"""Sessions, from agents' files and from request logs, and the clients that go through them."""

import gzip
import json
import math
from itertools import pairwise, takewhile

import pytest

from ascend_serving.errors import UserError
from ascend_serving.traces.clients import ClosedLoop
from ascend_serving.traces.formats.files import read_trace
from ascend_serving.traces.sessions import Sessions
from ascend_serving.traces.synthetic import synthetic_agents
from tests.unit.test_trace_log import line


def turn(t, tokens, first_id=1, **more):
    ids = list(range(first_id, first_id + tokens // 64))
    return {"t": t, "type": "n", "in": tokens, "out": 9, "hash_ids": ids, "api_time": 1, **more}


def sub_agent(t, first_id):
    turns = [turn(0, 128, first_id), turn(3, 256, first_id, think_time=2)]
    return {"t": t, "type": "subagent", "duration_ms": 4000, "requests": turns}


SESSION = {
    "block_size": 64,
    "hash_id_scope": "local",
    "requests": [
        turn(0, 200, stop="tool_use", think_time=0),
        sub_agent(2, 100),
        sub_agent(2, 200),
        turn(13, 330, stop="end_turn", think_time=12),
        turn(914, 700, stop="tool_use", think_time=900),
    ],
}


def read(folder, *sessions):
    for number, session in enumerate(sessions):
        data = session if isinstance(session, bytes) else json.dumps(session).encode()
        (folder / f"{number}.json").write_bytes(data)
    return read_trace(folder, warn=lambda doubt: None)


def shared(trace, first, second):
    pairs = zip(*(trace.prompt_tokens(row, 0) for row in (first, second)), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def test_a_session_has_its_pauses_its_stops_and_its_sub_agents_side_by_side(tmp_path):
    sessions = Sessions.of(read(tmp_path, SESSION), math.inf)
    assert sessions.scripts == [[[[0]], [[1, 2], [3, 4]], [[5]], [[6]]]]
    # The turn after the sub-agents pauses only from their end, and no pause passes 300 s.
    assert sessions.pauses == [0, 0, 2, 0, 2, 7, 300]
    assert [sessions.trace.label("calls_tool", row) for row in (0, 5, 6)] == [True, False, True]


def test_a_turn_extends_the_whole_last_prompt_and_no_other_sessions(tmp_path):
    trace = read(tmp_path, SESSION, gzip.compress(json.dumps(SESSION, indent=2).encode()))
    assert (shared(trace, 0, 5), shared(trace, 5, 6), shared(trace, 1, 2)) == (200, 330, 128)
    assert shared(trace, 0, 7) < 4 and shared(trace, 1, 3) < 4


def test_a_session_ends_before_the_turn_that_outgrows_the_context(tmp_path):
    trace = read(tmp_path, SESSION)
    assert Sessions.of(trace, 500).rows == [0, 1, 2, 3, 4, 5]
    with pytest.raises(UserError, match="--max-model-len"):
        Sessions.of(trace, 100)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (json.dumps(SESSION).encode()[:-40], "1.json is not one whole session"),
        (SESSION | {"block_size": 16}, "another block_size"),
        (SESSION | {"requests": []}, "1.json has no requests"),
        (SESSION | {"requests": [{"t": 4, "in": 5}]}, "t=4 needs in, out and hash_ids"),
        (SESSION | {"requests": [turn(0, 64, out=-1)]}, "requests.0..out"),
    ],
    ids=["cut", "blocks", "empty", "keys", "negative"],
)
def test_a_bad_session_is_refused_by_its_name(tmp_path, other, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, SESSION, other)


def test_a_log_yields_sessions_through_its_hashes_though_all_share_a_system_prompt(tmp_path):
    prompts = {0: [1, 2, 10], 1: [1, 2, 20], 2: [1, 2], 10: [1, 2, 10, 11], 31: [1, 2, 20, 21, 22]}
    prompts |= {40: [1, 2, 30], 50: [1, 2, 10, 11, 12]}
    took = {"ttft_ms": 1100, "tpot_ms": 100}
    rows = (line(t, hash_ids=ids, input_length=64 * len(ids), **took) for t, ids in prompts.items())
    sessions = Sessions.of(read(tmp_path, b"".join(rows)), math.inf)
    scripts = [[stage[0][0] for stage in script] for script in sessions.scripts]
    assert scripts == [[0, 3, 6], [1, 4], [2], [5]]
    assert [sessions.pauses[row] for row in (3, 4, 6)] == pytest.approx([8, 28, 38])


def served(loop, seconds):
    """Each request takes this long. Gives the most that were in flight."""
    flying, most = [], 0
    while flying or loop.due < math.inf:
        if flying and flying[0][0] <= loop.due:
            end, number = flying.pop(0)
            loop.ended(number, end)
        else:
            flying.append((loop.due + seconds, loop.send()))
            most = max(most, len(flying))
    return most


def test_a_user_sends_a_turn_only_when_the_last_has_ended_and_its_pause_has_passed(tmp_path):
    session = SESSION | {"requests": [turn(0, 64 * n, think_time=n) for n in (1, 2, 3)]}
    loop = ClosedLoop(Sessions.of(read(tmp_path, session), math.inf), users=1, turns=7, seed=0)
    assert served(loop, 10) == 1 and len(loop.scored) == 7
    for before, after in pairwise(loop.records):
        assert after.row == (before.row + 1) % 3
        assert after.arrival - before.arrival == 10 + after.row + 1
    first, again = [record for record in loop.records if record.row == 2][:2]
    assert first.prompt(loop.trace, 0)[:8] != again.prompt(loop.trace, 0)[:8]


def test_a_slower_server_gets_fewer_turns_and_never_more_than_its_users_send():
    sessions = Sessions.of(synthetic_agents(30, 0), math.inf)
    quick, slow = (ClosedLoop(sessions, 12, 200, 0) for _ in range(2))
    assert served(quick, 1) < served(slow, 100) == 12
    assert quick.result(0, label="", source="").rate > 3 * slow.result(0, label="", source="").rate
