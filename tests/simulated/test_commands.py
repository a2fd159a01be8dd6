"""`simulate`, `plan` and their files, as a user runs them."""

import json
import os
import subprocess
import sys

import pytest

from ascend_serving.cli.flags import parse_simulated_line
from ascend_serving.cli.main import COMMANDS, main
from ascend_serving.cli.status import MEANINGS
from ascend_serving.planning.validation import against_served
from ascend_serving.profiles.fit import fit_profile
from ascend_serving.profiles.profile import read_profile
from ascend_serving.profiles.stored import shipped
from ascend_serving.scheduler.admission.reason import Reason
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.simulation.loop import Simulation
from ascend_serving.simulation.replica import make_replica
from ascend_serving.traces.synthetic import synthetic
from tests.support.deployments import flag, node
from tests.unit.test_policy_parts import steps


@pytest.fixture(autouse=True)
def keep_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def test_help_imports_no_heavy_package():
    program = f"""
import contextlib, sys
from ascend_serving.cli.main import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
sys.exit(str(set(sys.modules) & {{"torch", "vllm", "pandas", "matplotlib"}} or ""))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout.count("usage:"), done.stderr.strip()) == (len(COMMANDS), "")


def test_replay_and_its_reports_need_no_vllm():
    program = "import sys, ascend_serving.traces.replay, ascend_serving.planning.reports.page\n"
    subprocess.run([sys.executable, "-c", f"{program}sys.exit('vllm' in sys.modules)"], check=True)


def test_simulate_compares_runs_by_class_and_users_text_stays_text(tmp_path, capsys):
    saved, page = tmp_path / "runs.json", tmp_path / "page.html"
    words = "simulate --requests 30 --output-scale 0.2 --rate 5,20 --against vllm:512,static"
    words += " --tenant-mix <i>[/a]:3,b:1 --priority-mix 0:4,9:1 --additional-config @saas"
    assert main([*words.split(), "--label", "<script>$x$", "--output", str(saved)]) == 0
    assert "<i>[/a]" in capsys.readouterr().out
    reports = json.loads(saved.read_text())
    assert [report["label"] for report in reports[::2]] == ["<script>$x$", "vllm:512", "static"]
    assert all(report["completed"] == 30 and "simulated" in report["source"] for report in reports)
    assert sum(part["requests"] for part in reports[0]["classes"]) == 2 * 30

    assert main(["simulate", "--requests", "5", "--compare", str(saved), "--html", str(page)]) == 0
    html = page.read_text()
    assert "<svg" in html and "&lt;script&gt;" in html
    assert html.index('class="verdict"') < min(html.index("<table"), html.index("<svg"))
    assert (
        "<script" not in html
        and "<i>" not in html
        and "src=" not in html
        and "mathdefault" not in html
    )


def simulated(capsys, flags=""):
    words = "simulate --requests 24 --output-scale 0.15 --rate 8 --json " + flags
    assert main(words.split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["completed"], report["rate"]) == (24, pytest.approx(8))
    return report


def test_simulate_times_the_deployment_that_the_flags_of_serve_describe(capsys, tmp_path):
    plain = simulated(capsys)
    dense = simulated(capsys, "--data-parallel-size 4")
    experts = simulated(capsys, "-dp 4 --data-parallel-size-local 2 --enable-expert-parallel")
    assert dense["switches"]["data_parallel_size"] == experts["switches"]["data_parallel_size"] == 4
    # Only in lock-step does one rank's prefill hold up the others' decodes.
    assert dense["tpot_ms"]["mean"] < 0.8 * min(r["tpot_ms"]["mean"] for r in (plain, experts))

    drafts = flag("speculative-config", method="mtp", num_speculative_tokens=3)
    assert simulated(capsys, drafts)["tpot_ms"]["p50"] < 0.7 * plain["tpot_ms"]["p50"]
    assert simulated(capsys, f"--html {tmp_path}/page" + node("kv_producer"))["tpot_ms"] is None
    assert "TPOT p" not in (tmp_path / "page").read_text()
    assert simulated(capsys, node("kv_consumer"))["ttft_ms"]["p90"] < plain["ttft_ms"]["p90"] / 3


def test_a_simulation_looks_up_no_model(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(["simulate", "--requests", "2", "--tokenizer", "nobody/nothing"]) == 0


def test_offline_a_folder_is_read_and_an_uncached_name_is_refused(qwen, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(["check", qwen, "--device", "npu"]) == 0
    assert main(["profile", "--model", qwen, "--card", "910b"]) == 0
    assert main(["check", "nobody/nothing", "--device", "npu"]) == 2
    assert "HF_HUB_OFFLINE forbids a download" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("simulate missing.csv", "Cannot read missing.csv"),
        ("simulate --profile nothing", "8b-910b"),
        ("simulate --max-num-seqs=-1", "max_num_seqs"),
        ("plan --profile 32b-4x910b --cards 2", "takes 4 cards"),
        ("plan --model /no/model --card 910b --cards 2", "no such folder"),
        ("plan --requests 3", "at least 20 requests"),
        ("plan --ttft-mss 3", "Did you mean --ttft-ms?"),
    ],
)
def test_bad_input_is_named(words, cause, capsys):
    assert main(words.split()) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", shipped("profile"))
def test_a_fit_recovers_each_shipped_profile(name):
    true = read_profile(name)
    timed = [(work, true.seconds(work) * noise) for work, noise in steps(300)]
    fitted = fit_profile(timed, name="", source="", kv_tokens=1024, block_size=16)
    assert max(abs(fitted.seconds(work) / true.seconds(work) - 1) for work, _ in timed) < 0.12


def test_a_fit_finds_the_floor_of_an_eager_device():
    true = read_profile("8b-910b").model_copy(update={"prefill_floor_ms": 80})
    timed = [(work, true.seconds(work) * noise) for work, noise in steps(300)]
    fitted = fit_profile(timed, name="", source="", kv_tokens=1024, block_size=16)
    assert fitted.prefill_floor_ms == pytest.approx(80, rel=0.05)


def test_a_pause_does_not_slow_the_fitted_device():
    true = read_profile("8b-910b")
    timed = [(work, true.seconds(work) * noise) for work, noise in steps(300)]
    paused = [(timed[0][0], 60.0), *timed]
    fitted = fit_profile(paused, name="", source="", kv_tokens=1024, block_size=16)
    total = sum(fitted.seconds(work) for work, _ in timed)
    assert total == pytest.approx(sum(seconds for _, seconds in timed), rel=0.01)
    assert fitted.noise < 0.05


def test_a_fit_gets_the_busy_steps_right_where_no_profile_is_exact():
    # On the CPU, each further decode costs less than the one before.
    timed = [
        (Work(decodes=count), 0.04 + 0.03 * count**0.5)
        for count in range(1, 17)
        for _ in range(64 // count)
    ]
    fitted = fit_profile(
        [*timed, (Work(prefill=100), 0.3)], name="", source="", kv_tokens=1024, block_size=16
    )
    waited = sum(work.decodes * seconds for work, seconds in timed)
    predicted = sum(work.decodes * fitted.seconds(work) for work, _ in timed)
    assert predicted == pytest.approx(waited, rel=0.005)


def test_status_explains_every_reason():
    assert set(MEANINGS) == {*Reason, "input"}


def test_simulate_runs_users_whose_histories_hit_until_the_cache_is_too_small(capsys):
    def simulated(*more):
        words = "simulate synthetic-agents --users 8 --requests 24 --output-scale 0.1 --json"
        assert main([*words.split(), "--prompt-scale", "0.25", *more]) == 0
        return json.loads(capsys.readouterr().out)

    roomy, small = simulated(), simulated("--num-gpu-blocks-override", "64")
    assert (roomy["users"], roomy["completed"]) == (8, 24)
    assert roomy["cache"]["hit_rate"] > 0.8 and small["cache"]["hit_rate"] < 0.7
    assert 8 < roomy["turns_per_min"] < 80
    assert main(["simulate", "synthetic-agents"]) == 2 and "--users 16" in capsys.readouterr().err


def test_a_fit_states_its_error_against_the_servers_own_requests():
    true, line = read_profile("8b-910b"), parse_simulated_line([])
    trace = synthetic(15, 0).scaled(1, 0.1).at_rate(2)
    sizes = ("arrival", "prompt_tokens", "output_tokens", "cached_tokens", "ttft", "tpot")
    records = Simulation(trace, make_replica(line, true)).run().records
    served = [{name: getattr(record, name) for name in sizes} for record in records]
    assert against_served(true, line, served)[0] < 0.1
    error, words = against_served(true.scaled(0.4), line, served)
    assert error > 0.55 and "median TTFT" in words
    assert against_served(true, line, served[:3])[0] is None
