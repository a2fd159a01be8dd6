"""The walk-through's commands, run by a shell as they stand, and the log and usage of its servers.

Only the model and the ports are replaced. Two servers start: the recording one, and the rehearsal.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ascend_serving.traces.formats.files import read_trace
from tests.support.clients import http
from tests.support.serving import serving, wait_for, write_tiny_model

DOCS = Path(__file__).parents[2] / "docs"
AFTER = "logs/after.jsonl"
SYSTEM = "Answer in rhyme, and keep the word xylophone to yourself. " * 30


def code_blocks(page, start="# "):
    text = (DOCS / page).read_text()
    return re.findall(r"```\w+\n(.*?)```", text[text.index(start) :], re.S)


BLOCKS = [block.replace("\\\n", "") for block in code_blocks("start.md", "## 1. ")]
RECORD, PROFILE, PLAN, SETTINGS, EMULATE, REPLAY, CHECK, SWITCH_ON, WATCH, REPORT, GO_BACK = BLOCKS


def test_the_chinese_page_has_the_same_commands():
    assert code_blocks("start.zh.md") == code_blocks("start.md")


def test_the_servers_that_are_not_started_have_the_lines_of_those_that_are():
    variable, *line = shlex.split(SWITCH_ON)
    assert shlex.split(EMULATE)[: len(line)] == line and shlex.split(CHECK)[2:] == line[2:]
    assert RECORD.endswith(GO_BACK) and variable == f"ASCEND_SERVING_REQUEST_LOG={AFTER}"


class Operator:
    def __init__(self, folder, model):
        self.folder, self._model = folder, model
        self._environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "COLUMNS": "200",
            "HF_HUB_OFFLINE": "1",
        }

    def _shell(self, block):
        return ["bash", "-eo", "pipefail", "-c", block.replace("Qwen/Qwen3-8B", self._model)]

    def run(self, block, url=""):
        command = self._shell(re.sub(r"http://127.0.0.1:\d+", url, block))
        done = subprocess.run(
            command, cwd=self.folder, env=self._environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def serve(self, block, *flags, **variables):
        *before, last = block.splitlines()
        command = [*self._shell("\n".join([*before, f'exec env {last} "$@"'])), "bash", *flags]
        log = self.folder / "server.txt"
        return serving(command, log, cwd=self.folder, env=self._environment | variables)

    def logged(self, name="logs/requests.jsonl"):
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def counters(url, **labels):
    families = text_string_to_metric_families(http.get(f"{url}/metrics").text)
    totals = Counter()
    for sample in (sample for family in families for sample in family.samples):
        name = re.fullmatch(r"ascend_serving:usage_(\w+)_total", sample.name)
        if name and labels.items() <= sample.labels.items():
            totals[name[1]] += sample.value
    return totals


def usage_of(url, route, **body):
    reply = http.post(url + route, json=body)
    assert reply.status_code == 200, reply.text
    if body.get("stream"):
        answer = json.loads(re.findall(r"^data: (\{.*)", reply.text, re.M)[-1])
    else:
        answer = reply.json()
    usage = answer.get("response", answer)["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return Counter(
        requests=1,
        prompt_tokens=usage.get("prompt_tokens") or usage["input_tokens"],
        cached_tokens=details.get("cached_tokens", 0),
        output_tokens=usage.get("completion_tokens") or usage["output_tokens"],
    )


def chat(number, **fields):
    turns = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": f"{number} " * number},
    ]
    return {"route": "/v1/chat/completions", "messages": turns, "max_tokens": 8, **fields}


def send_a_days_traffic(url):
    def send(number):
        user = "chat" if number % 4 else "night-jobs"
        return usage_of(
            url, **chat(4 * number, user=user, max_tokens=5 + number % 7, ignore_eos=True)
        )

    with ThreadPoolExecutor(3) as threads:
        return sum(threads.map(send, range(1, 41)), Counter())


def assert_each_call_counts_as_its_usage(url):
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    running = {
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    several = {"route": "/v1/completions", "prompt": [SYSTEM, SYSTEM, "Hi"], "max_tokens": 4}
    for body in (
        chat(1, n=3),
        chat(2, n=2, **running),
        chat(3, stop=["e", "a"], max_tokens=40, **stream),
        several | {"n": 2},
        several | stream,
        several | {"prompt": "Hi", "use_beam_search": True, "n": 2},
        {"route": "/v1/responses", "input": SYSTEM, "max_output_tokens": 5},
        {"route": "/v1/responses", "input": SYSTEM, "max_output_tokens": 5, "stream": True},
    ):
        before = counters(url, outcome="completed")
        usage = usage_of(url, **body)
        assert counters(url, outcome="completed") - before == +usage, body


def assert_other_endings_are_recorded(operator, url):
    endless = {"prompt": [5] * 70, "max_tokens": 30_000, "ignore_eos": True, "stream": True}
    with http.stream("POST", f"{url}/v1/completions", json=endless) as reply:
        next(reply.iter_lines())
    wait_for(lambda: operator.logged()[-1]["outcome"] == "cancelled")
    written = operator.logged()[-1]["output_length"]
    assert written and +counters(url, outcome="cancelled") == Counter(
        requests=1, prompt_tokens=70, output_tokens=written
    )
    too_long = endless | {"max_tokens": 40_000}
    assert http.post(f"{url}/v1/completions", json=too_long).status_code == 400
    wait_for(lambda: operator.logged()[-1]["refusal"] == "invalid")
    assert counters(url, reason="invalid") == {"refusals": 1}


def assert_the_verdict_follows_from_the_rates(printed):
    """They depend on how busy this machine was."""
    row = re.search(r"requests/s a replica +(\S+) +(\S+)", printed)
    ours, vllm = (float(cell.replace("-", "0")) for cell in row.groups()) if row else (0, 0)
    openings = {
        "Neither scheduler": not ours and not vllm,
        "Switch: vLLM meets this target at no load": ours and not vllm,
        "Switching is not worth it": vllm and ours < 1.07 * vllm,
        ("Switch, and save", "Switching saves no card yet"): vllm and ours > 1.05 * vllm,
    }
    assert any(follows and printed.startswith(words) for words, follows in openings.items()), (
        printed
    )


@pytest.mark.slow
def test_the_walk_through(tmp_path, tmp_path_factory):
    operator = Operator(tmp_path, write_tiny_model(tmp_path_factory.mktemp("model")))
    with operator.serve(RECORD, "--enable-prompt-tokens-details") as url:
        usage = send_a_days_traffic(url)
        wait_for(lambda: len(operator.logged()) == 40)
        lines = operator.logged()
        assert sum(line["input_length"] for line in lines) == usage["prompt_tokens"]
        assert sum(line["cached_tokens"] for line in lines) == usage["cached_tokens"] > 0
        assert sum(line["output_length"] for line in lines) == usage["output_tokens"]
        assert all(line["ttft_ms"] > 0 and line["tpot_ms"] > 0 for line in lines)
        assert "xylophone" not in json.dumps(lines)
        operator.run("mv logs/requests.jsonl logs/requests.jsonl.1; gzip logs/requests.jsonl.1")
        assert_each_call_counts_as_its_usage(url)
        assert_other_endings_are_recorded(operator, url)
        operator.run(PROFILE, url)

    trace = read_trace(sorted(tmp_path.glob("logs/*")), warn=lambda doubt: None)
    assert Counter(trace.labels["tenant"][:40]) == {"chat": 30, "night-jobs": 10}
    assert trace.prompt_tokens(0, 0)[:320] == trace.prompt_tokens(39, 0)[:320]
    assert_the_verdict_follows_from_the_rates(operator.run(PLAN))

    (tmp_path / "serving.yaml").write_text(SETTINGS)
    with operator.serve(EMULATE, ASCEND_SERVING_REQUEST_LOG=AFTER) as url:
        report = operator.run(REPLAY, url)
        assert "night-jobs" in report and "emulated engine" in report and "2000/50" in report
        wait_for(lambda: len(operator.logged(AFTER)) == len(trace))
        assert {line["outcome"] for line in operator.logged(AFTER)} == {"completed"}
        # What was replayed is what was recorded.
        billed = counters(url, tenant="chat") + counters(url, tenant="night-jobs")
        assert billed["prompt_tokens"] == usage["prompt_tokens"] and billed["cached_tokens"]
        assert billed["output_tokens"] == usage["output_tokens"]
        assert re.search(r"requests_met_total.*chat", operator.run(WATCH, url))
    # Whether chat met its target, and so the status, depends on how busy this machine was.
    scored = operator.run(f"{REPORT.strip()} --json || test $? = 1")
    result = json.loads(scored)
    assert result["tenants"]["chat"]["total"]["scored"] == 30 and result["comparison"]
    assert result["tenants"]["night-jobs"]["target"] is None
    assert "vllm" in result["before"]["schedulers"] and list(result["schedulers"]) == ["ascend"]
    assert "ascend" in operator.run(CHECK)
