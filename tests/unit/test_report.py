"""`report`, from a request log's files to what an operator reads."""

import csv
import gzip
import json
import subprocess
import sys
import time
import tracemalloc
from datetime import datetime
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from rich.cells import cell_len

from ascend_serving.cli.main import main
from ascend_serving.planning.score import Goal
from ascend_serving.scheduler.job import Target
from ascend_serving.traces.run import Outcome, Record

RELEASED = Path(__file__).parents[1] / "released/6c4dac0/requests.jsonl"
START = datetime.fromisoformat("2026-10-24T00:00+00:00").timestamp()
HOUR, DAY = 3600, 86_400
TARGET = {"ttft_ms": 1000, "tpot_ms": 50, "attainment": 0.9}
NO_TOKEN = {"ttft_ms": None, "tpot_ms": None, "output_length": 0, "usage": {}}
LEFT = {"outcome": "cancelled"}
VLLM = {"target": None, "scheduler": "vllm"}


def line(second, **fields):
    usual = {
        "log_version": 1, "timestamp": 1000 * (START + second), "id": f"r{second}", "model": "m",
        "scheduler": "ascend", "tenant": "chat", "target": TARGET, "outcome": "completed",
        "input_length": 200, "output_length": 10, "ttft_ms": 100, "tpot_ms": 20,
        "usage": {"prompt_tokens": 200, "cached_tokens": 50, "output_tokens": 10},
    }  # fmt: skip
    return json.dumps(usual | fields).encode() + b"\n"


def lines(count, start=0, gap=1, **fields):
    return b"".join(line(start + gap * i, **fields) for i in range(count))


def refused(reason):
    return NO_TOKEN | {"outcome": "refused", "refusal": reason}


@pytest.fixture(autouse=True)
def zone(monkeypatch):
    def use(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    use("UTC")
    yield use
    monkeypatch.undo()
    time.tzset()


@pytest.fixture
def report(tmp_path, capsys, monkeypatch):
    """Bytes stand for a file that holds them. Gives the JSON, with the status and what was said."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*words):
        for number, word in enumerate(words):
            if isinstance(word, bytes):
                Path(f"log.{number}").write_bytes(word)
        argv = [f"log.{n}" if isinstance(w, bytes) else str(w) for n, w in enumerate(words)]
        status = main(["report", *argv, "--output", "out.json"])
        out, err = capsys.readouterr()
        result = json.loads(Path("out.json").read_text()) if status < 2 else {}
        return result | {"status": status, "out": out, "said": " ".join(out.split()), "err": err}

    return run


@pytest.mark.parametrize(
    ("fields", "met", "scored"),
    [
        ({"ttft_ms": 1000, "tpot_ms": 50}, 1, 1),
        ({"ttft_ms": 1000.01}, 0, 1),
        ({"tpot_ms": 50.01}, 0, 1),
        ({"output_length": 1, "tpot_ms": None}, 1, 1),
        ({"ttft_ms": 2000, "target": {"ttft_ms": 3000}}, 1, 1),
        ({"outcome": "failed"}, 0, 1),
        (refused("queue_full"), 0, 1),
        (refused("rate_limited"), 0, 1),
        (refused("invalid"), 0, 0),
        (refused("unauthorized"), 0, 0),
        (refused("queue_full") | {"background": True, "target": None}, 0, 0),
        ({"ttft_ms": 9000, "background": True, "target": None}, 0, 0),
        (LEFT | {"cancelled_after_ms": 300}, 1, 1),  # it had read enough
        (LEFT | {"cancelled_after_ms": 30_000}, 0, 1),  # its stream had stalled
        (LEFT | NO_TOKEN | {"cancelled_after_ms": 300}, 0, 0),
        (LEFT | NO_TOKEN | {"cancelled_after_ms": 3000}, 0, 1),
        (LEFT | NO_TOKEN, 0, 1),
    ],
)
def test_what_is_a_miss(report, fields, met, scored):
    result = report(line(0, **fields), "--ttft-ms", 5)
    assert (result["total"]["met"], result["total"]["scored"]) == (met, scored)
    assert result["status"] == (met < scored)


def test_the_score_is_that_of_a_plan_and_the_percentiles_are_exact(report):
    draw, records, log = np.random.default_rng(0), [], b""
    for second in range(300):
        ttft, tpot = draw.uniform(1, 1200), draw.uniform(1, 60)
        times = [second + ttft / 1000, second + (ttft + 9 * tpot) / 1000]
        outcome = Outcome.COMPLETED if second % 10 else Outcome.ERROR
        records.append(
            Record(second, 200, 10, outcome=outcome, output_tokens=10, token_times=times)
        )
        log += line(
            second, ttft_ms=ttft, tpot_ms=tpot, outcome="completed" if second % 10 else "failed"
        )
    total = report(log)["total"]
    assert total["within_target"] == Goal(Target(1, 0.05)).score(records).attainment
    wanted = np.percentile([1000 * record.ttft for record in records], [50, 90, 99])
    assert [*total["ttft_ms"].values()] == pytest.approx(wanted, abs=0.01)


@pytest.mark.parametrize(("attainment", "status"), [(0.8, 0), (0.9, 0), (0.95, 1)])
def test_each_tenant_is_held_to_its_own_attainment(report, attainment, status):
    own = {"tenant": "agents", "target": TARGET | {"attainment": attainment}}
    result = report(lines(500) + lines(9, **own) + line(9, **own, ttft_ms=5000))
    assert result["status"] == status == result["tenants"]["agents"]["missed_attainment"]
    assert ("agents had 90.0% within target, and should have 95%" in result["said"]) == status


def test_each_tenant_and_period_has_its_figures_and_they_add_up(report):
    sample = {"choice": 1, "cached_tokens": 192, "usage": {"output_tokens": 7}}
    log = lines(3, waited_for="seats") + line(0, **sample) + line(5, **refused("queue_full"))
    log += line(2 * HOUR, waited_for="kv_now", ttft_ms=4000) + line(2 * HOUR, tenant=None)
    result = report(log, "--csv", "out.csv")
    first, last = result["tenants"]["chat"]["periods"].values()
    assert first["usage"] == {"prompt_tokens": 600, "cached_tokens": 150, "output_tokens": 37}
    assert (first["requests"], first["within_target"], first["hit_rate"]) == (5, 0.8, 0.25)
    assert (first["refusals"], first["waited_for"]) == ({"queue_full": 1}, {"seats": 3})
    assert (first["misses_waited_for"], last["misses_waited_for"]) == ({}, {"kv_now": 1})
    assert (result["version"], last["worst_wait_ms"]) == (1, 4000)
    assert "chat: queue_full 1" in result["said"] and "chat: kv_now 1 1" in result["said"]
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["tenant"] for row in rows] == ["chat", "chat", "*"]
    for kind, tokens in result["total"]["usage"].items():
        logged = sum(json.loads(each)["usage"].get(kind, 0) for each in log.splitlines())
        assert tokens == logged == sum(int(row[f"usage.{kind}"]) for row in rows)


@pytest.mark.parametrize(
    ("span", "period"), [(0, "minute"), (DAY, "hour"), (31 * DAY, "day"), (400 * DAY, "month")]
)
def test_the_period_follows_the_span(report, span, period):
    assert report(line(0, id="a") + line(span), "--html", "out.html")["period"] == period


def test_periods_follow_the_local_calendar(report, zone):
    zone("CET-1CEST,M3.5.0,M10.5.0/3")
    result = report(log := lines(48, gap=HOUR), "--period", "day")
    assert {start: each["requests"] for start, each in result["periods"].items()} == {
        "2026-10-24T00:00:00+02:00": 22,
        "2026-10-25T00:00:00+02:00": 25,
        "2026-10-26T00:00:00+01:00": 1,
    }
    assert "CEST (+0200) and CET (+0100)" in result["said"]
    assert len(report(log, "--period", "hour")["periods"]) == 48


@pytest.mark.parametrize(("on_time", "status"), [(9, 0), (8, 1)])
def test_users_whom_nobody_listed_are_judged_together(report, on_time, status):
    late = line(99, tenant="ann", unlisted=True, ttft_ms=5000)
    assert report(lines(on_time, tenant="bob", unlisted=True) + late)["status"] == status


def test_a_released_log_is_billed_as_it_was_and_takes_its_target_from_the_flags(report):
    bare, result = report(RELEASED), report(RELEASED, "--ttft-ms", 50, "--tpot-ms", 20)
    assert (bare["status"], result["status"]) == (0, 1) and "--ttft-ms" in bare["said"]
    chat = result["tenants"]["chat"]["total"]
    assert (chat["met"], chat["scored"], [*chat["usage"].values()]) == (2, 3, [500, 128, 27])


A, B = lines(30), lines(30, 30)


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ([B, b"", gzip.compress(A)], ""),
        ([A + B, "log.0"], ""),
        ([A + B, gzip.compress(B)], "30 lines that it has twice"),
        ([A + B + line(99)[:-9]], "1 line, cut off"),
        ([A + B + line(98, ttft_ms=1e300) + line(99, usage={"output_tokens": 2**40})], "2 lines"),
        ([A, gzip.compress(B + line(99), 0)[:-20]], "log.1 is cut off"),
        ([A + B, b"notes"], "log.1, which is not a request log"),
    ],
)
def test_every_state_of_a_log_gives_the_same_report(report, files, warning):
    result = report(*files)
    assert warning in result["err"] and bool(warning) == bool(result["err"])
    assert result["out"] == report(A + B)["out"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([b""], "it is empty"),
        ([b"TIMESTAMP,ContextTokens\n0,1\n"], "not a request log"),
        ([bytes(range(256))], "not a request log"),
        ([A[:50]], "no line of it is a whole line"),
        ([line(0, log_version=2)], "has version 2"),
        (["missing"], "Cannot read missing"),
        ([A, "--before", b""], "log.2: it is empty"),
        ([A, "--csv", "log.0"], "would overwrite the log"),
        ([A, "--csv", "/dev/full"], "Cannot write"),
        ([lines(1600, gap=60), "--period", "minute"], "longer --period"),
    ],
)
def test_bad_input_is_told_apart_from_a_miss(report, words, cause):
    result = report(*words)
    assert result["status"] == 2 and cause in result["err"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert all(value[0] == "#" for name, value in attributes if name.endswith(("href", "src")))

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.mark.parametrize(
    "name",
    ["\x1b[2J\n\u202e", "[/b] :smile:", "<script>&amp;", "=1+1", " @A1", r"$\x$", "夜间", "all"],
)
def test_a_name_stays_text(report, name):
    odd = {"tenant": name, "model": name, "waited_for": name, "ttft_ms": 5000}
    log, before = (lines(30, at, **odd) + line(at, id="other", model=name) for at in (0, -DAY))
    result = report(log, "--before", before, "--csv", "out.csv", "--html", "out.html")
    shown = "".join(c if c.isprintable() else "\ufffd" for c in name)
    assert [*result["tenants"]] == [*result["comparison"]["tenants"], "chat"] == [shown, "chat"]
    assert result["out"].count(shown.strip()) > 9 and "\x1b" not in result["out"]
    page = Page("out.html")
    assert shown.strip() in page.texts and "script" not in page.tags and "svg" in page.tags
    row = next(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert row["tenant"] == ("'" + name if name in ("=1+1", " @A1") else shown)


def test_no_figure_is_cut_at_80_columns(report):
    large = {"ttft_ms": 123_456, "usage": dict.fromkeys(("prompt_tokens", "output_tokens"), 10**7)}
    log = b"".join(lines(400, tenant=name * 99, **large) for name in "ab夜")
    out = report(log)["out"].splitlines()
    assert max(map(cell_len, out)) <= 80
    assert not [each for each in out if any(f"{c}…" in each for c in "0123456789,%")]


def test_many_names_take_no_more_room_and_hide_no_busy_tenant(report, monkeypatch):
    monkeypatch.setattr("ascend_serving.planning.logs.columns._NAMES_KEPT", 1200)
    monkeypatch.setattr("ascend_serving.planning.logs.columns._MOST_TENANTS", 100)
    users = b"".join(
        line(i, tenant=f"{i:0256}", ttft_ms=100 if i % 50 else 9999) for i in range(20_000)
    )
    monkeypatch.setattr("ascend_serving.traces.formats.files._SNIFFED", 1000)
    log = line(-1) + users + lines(150, 20_000)
    report(A)  # so that imports are not counted
    tracemalloc.start()
    result = report(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    counts = {name: tenant["total"]["requests"] for name, tenant in result["tenants"].items()}
    assert counts == {"*": 20_000, "chat": 151} and result["status"] == 0
    assert peak < 200 * 20_000  # the names alone would take more


def test_a_long_list_of_tenants_is_cut_but_keeps_those_that_missed(report):
    log = b"".join(lines(2, tenant=f"t{i}") for i in range(300)) + line(0, tenant="z", ttft_ms=9999)
    result = report(log, "--html", "out.html")
    assert len(result["tenants"]) == 301 and "20 of 301" in result["said"]
    assert "z" in (page := Page("out.html")).texts and page.tags.count("tr") < 100


def day(start, quiet_hours, busy_hours, busy_ttft, **fields):
    """Only the busy hours can miss."""
    quiet = lines(60 * quiet_hours, start, 60, **fields)
    return quiet + lines(360 * busy_hours, start + 12 * HOUR, 10, ttft_ms=busy_ttft, **fields)


def test_a_quieter_day_is_no_gain_and_a_faster_one_is(report):
    before = day(-DAY, 2, 3, 5000, **VLLM)
    quieter = report(day(0, 9, 1, 5000), "--before", before)
    change = quieter["comparison"]["tenants"]["chat"]
    assert change["now"]["within_target"] == pytest.approx(0.6, abs=0.01)
    assert change["before"] == pytest.approx(change["now"], abs=0.01)
    faster = report(day(0, 2, 3, 900), "--before", before, "--ttft-ms", 9999)
    assert "at like load, chat went from 10.0% to 100.0%" in faster["said"]
    assert faster["status"] == 0 and faster["before"]["schedulers"] == {"vllm": 1200}


def test_background_work_is_load_with_no_target_on_either_side(report):
    before = lines(99, -DAY, **VLLM) + lines(99, -DAY, tenant="night", **VLLM)
    now = (
        lines(99) + lines(99, tenant="night", background=True, target=None) + line(0, tenant="new")
    )
    result = report(now, "--before", before, "--ttft-ms", 1000)
    assert result["comparison"]["tenants"]["night"]["before"]["within_target"] is None
    assert "Too few requests at like load to compare: new." in result["said"]
    assert report(lines(99), "--before", before)["comparison"]["too_different"]


@pytest.mark.parametrize(
    ("before", "why"),
    [
        (lines(99, -DAY, gap=2), "was 0.505 requests a second and is now 1.01"),
        (lines(99, -DAY, input_length=900), "the mean prompt was 900 tokens and is now 200"),
        (lines(99, -DAY, output_length=5), "the mean answer was 5 tokens and is now 10"),
        (lines(99, -DAY, model="big"), "the model was big and is now m"),
        (lines(99, -DAY, tenant="other"), "no tenant has 20 requests"),
        (lines(99, -DAY, **refused("invalid")), "only 0% of the requests"),
        (lines(99), "both have the same 99 lines"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_logs_that_are_too_different_are_not_compared(report, before, why):
    result = report(lines(99), "--before", before)
    assert "too different to compare" in result["said"] and why in result["said"]
    assert (result["status"], result["comparison"]["tenants"]) == (0, {})


def test_it_imports_neither_torch_nor_vllm(tmp_path):
    words = ["report", str(RELEASED), "--json", "--html", str(tmp_path / "page")]
    code = f"import sys; from ascend_serving.cli.main import main; main({words});"
    code += "assert not {'torch', 'vllm'} & set(sys.modules)"
    assert json.loads(subprocess.check_output([sys.executable, "-c", code]))["version"] == 1
