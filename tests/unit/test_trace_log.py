"""A request log is a trace, in whatever state a server and logrotate leave it."""

import gzip
import json
import tracemalloc

import pytest

from ascend_serving.errors import UserError
from ascend_serving.traces.formats.files import read_trace


def line(second, **fields):
    usual = {"id": f"r{second}", "outcome": "completed", "input_length": 200, "output_length": 10}
    row = {"log_version": 1, "timestamp": 1.8e12 + 1000 * second, **usual, **fields}
    return json.dumps(row, ensure_ascii=False).encode() + b"\n"


# In the order in which they ended.
B, A, C = (
    line(1, tenant="夜间", hash_ids=[5, 6, 8], background=True),
    line(0, tenant="chat", hash_ids=[5, 6, 7], session="ab"),
    line(3, input_length=30, priority=-1),
)
CUT = line(9, tenant="夜间")[:-5]  # within a character


def read(tmp_path, *contents):
    paths, warnings = [tmp_path / f"log.{i}" for i in range(len(contents))], []
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return read_trace(paths, warn=warnings.append), " ".join(warnings)


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ([B + A + C], ""),
        ([b"", C, gzip.compress(B + A)], ""),
        ([gzip.compress(B) + gzip.compress(A + C)], ""),
        ([A + C, B + A], ""),
        ([b"\xef\xbb\xbf" + (B + A + b"\n" + C).replace(b"\n", b"\r\n")], ""),
        ([b"\0" * 99 + B + A + C], ""),
        ([B + A + C + CUT], "1 line, cut off"),
        ([CUT[20:] + b"\n" + B + CUT + b"\n" + A, C], "2 lines, cut off"),
        ([C, gzip.compress(B + A + line(9), 0)[:-20]], "log.1 is cut off"),
        ([B + A + C, b"notes"], "log.1, which is not a request log"),
        (
            [B + A + C + line(4, input_length=None, outcome="refused", refusal="invalid")],
            "1 invalid",
        ),
    ],
)
def test_every_state_of_a_log_gives_the_same_trace(tmp_path, files, warning):
    trace, warned = read(tmp_path, *files)
    assert warning in warned and bool(warning) == bool(warned)
    assert (trace.arrivals.tolist(), trace.prompts.tolist()) == ([0, 1, 3], [200, 200, 30])
    assert trace.labels == {
        "tenant": ["chat", "夜间", None],
        "session": ["ab", None, None],
        "priority": [0, 0, -1],
        "background": [False, True, False],
    }
    first, second = trace.prompt_tokens(0, seed=0), trace.prompt_tokens(1, seed=0)
    assert first[:128] == second[:128] and first[128:132] != second[128:132]
    assert first[:4] != trace.prompt_tokens(0, seed=1)[:4]
    assert len(read_trace(tmp_path, warn=lambda doubt: None)) == 3


def test_requests_that_found_no_room_are_still_demand(tmp_path):
    full = {"outcome": "refused", "refusal": "queue_full", "output_length": 0}
    trace, warned = read(
        tmp_path,
        line(0)
        + line(1, **full, max_tokens=999)
        + line(2, **full, max_tokens=4)
        + line(3, outcome="cancelled", output_length=2)
        + line(4, **full | {"refusal": "never_fits"}),
    )
    assert trace.outputs.tolist() == [10, 10, 4, 2] and trace.labels == {}
    assert "2 requests ended before" in warned and "1 never_fits" in warned


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([A + line(1, log_version=2)], "has version 2"),
        ([b'{"log_version": 2, "other": "keys"}'], "has version 2"),
        ([line(0, input_length=None, outcome="refused", refusal="unauthorized")], "1 unauthorized"),
        ([b""], "no requests"),
        ([b"TIMESTAMP,ContextTokens,GeneratedTokens\n0,1,1"] * 2, "Give one file"),
        ([gzip.compress(A * 1000)], "GiB"),
        ([b"[" + A.strip() + b"]"], "one JSON object a line"),
    ],
)
def test_logs_that_cannot_be_a_trace(tmp_path, monkeypatch, files, cause):
    monkeypatch.setattr("ascend_serving.traces.formats.files.MAX_LOG_BYTES", 10_000)
    with pytest.raises(UserError, match=cause):
        read(tmp_path, *files)


def test_any_trace_may_be_gzipped(tmp_path):
    trace, _ = read(tmp_path, gzip.compress(b"TIMESTAMP,ContextTokens,GeneratedTokens\n0,5,7\n"))
    assert (trace.prompts.tolist(), trace.outputs.tolist()) == ([5], [7])


def test_a_logs_hashes_are_not_held_in_memory(tmp_path):
    lines = (line(i, hash_ids=list(range(10**15 + i, 10**15 + i + 200))) for i in range(4000))
    (path := tmp_path / "log").write_bytes(b"".join(lines))
    tracemalloc.start()
    trace = read_trace(path)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert trace.prefixes[3999][-1] == 10**15 + 4198
    assert held < 200 * len(trace) and peak < path.stat().st_size / 2
