"""`plan`: its shortcuts against full simulations, and its answers as a user reads them."""

import json
import os
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest

from ascend_serving.cli.check import check_line
from ascend_serving.cli.flags import parse_simulated_line
from ascend_serving.cli.main import main
from ascend_serving.ops.device import Device
from ascend_serving.planning import trial
from ascend_serving.planning.arithmetic import Costs
from ascend_serving.planning.reports.plans import Plan, Splits
from ascend_serving.planning.sample import Part, Sample, busiest_hour, take_sample, worst_burst
from ascend_serving.planning.score import Goal, Score
from ascend_serving.planning.sizing import Capacity, Sizing
from ascend_serving.planning.trial import Arrivals, Held
from ascend_serving.planning.tuner import BUDGET, BUDGETS, HOLD, INTERVAL, Tuner, climb
from ascend_serving.planning.workers import seconds_left
from ascend_serving.scheduler.job import Target
from ascend_serving.scheduler.settings import Tenant
from ascend_serving.simulation.coasting import Coasting
from ascend_serving.simulation.loop import Simulation
from ascend_serving.simulation.replica import make_replica
from ascend_serving.traces.run import Outcome, Record
from ascend_serving.traces.sessions import Sessions
from ascend_serving.traces.synthetic import synthetic, synthetic_agents
from ascend_serving.traces.trace import Trace
from tests.support.deployments import EXPERTS, SLO, flag, node
from tests.support.harness import PLAIN as PROFILE

COSTS = Costs(PROFILE)
TARGET = Target(2, 0.05)
OURS = ["--additional-config", "@chat"]
SHORT = "plan --requests 30 --output-scale 0.05 --no-enable-prefix-caching"


@pytest.fixture(autouse=True)
def keep_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.fixture
def briefly(monkeypatch):
    """For tests of what a plan says, and not of how good its search is."""
    monkeypatch.setattr(Tuner, "neighbours", lambda *_: iter(()))
    monkeypatch.setattr(trial, "_REQUESTS", 200)
    monkeypatch.setattr(trial, "_LEAST_WARM_UP", 16)
    monkeypatch.setattr(trial, "_LEAST_TURNS_A_USER", 1)


def replica(*flags, **changes):
    return make_replica(parse_simulated_line(list(flags)), PROFILE.model_copy(update=changes))


def whole(trace):
    return Arrivals(Sample(Part(trace, 0, 1), Part(trace, 0, 1)), COSTS)


def planned(capsys, words, *more):
    code = main([*words.split(), *more, "--json"])
    printed = capsys.readouterr()
    return code, json.loads(printed.out)["plans"], printed.err


@pytest.mark.parametrize("flags", [[], OURS], ids=["vllm", "ours"])
def test_coasting_asks_the_scheduler_less_and_gives_the_same_times(flags):
    trace, engine = synthetic(12, 0).scaled(1, 0.4).at_rate(1.5), replica(*flags)
    steps, times = [], []
    for kind in (Simulation, Coasting):
        simulation = kind(trace, engine)
        schedule, calls = simulation.schedulers[0].schedule, []
        simulation.schedulers[0].schedule = lambda s=schedule, c=calls: c.append(0) or s()
        records = simulation.run().records
        assert [record.output_tokens for record in records] == trace.outputs.tolist()
        assert simulation.schedulers[0].kv_cache_manager.usage == 0
        steps.append(len(calls))
        times.append(np.mean([(record.ttft, record.tpot) for record in records], axis=0))
    assert steps[1] < steps[0] / 3
    assert times[1] == pytest.approx(times[0], rel=0.04)


PRIORITIES = flag(
    "additional-config",
    ascend_scheduler_config=SLO["ascend_scheduler_config"]
    | {"policy": "priority", "tenants": {"night": {"background": True}}},
)


@pytest.mark.each_vllm
@pytest.mark.parametrize(
    ("flags", "kv_tokens"),
    [
        ("--max-num-batched-tokens 256 --long-prefill-token-threshold 128", 100_000),
        ("--max-num-batched-tokens 256 --no-async-scheduling", 6000),
        (PRIORITIES, 100_000),
        (flag("additional-config", **SLO) + node("kv_consumer"), 100_000),
    ],
    ids=["vllm", "full cache", "ours", "decode node"],
)
def test_parking_decodes_changes_no_time(flags, kv_tokens):
    trace = synthetic(30, 0).scaled(0.4, 0.4).at_rate(20)
    trace = trace.mixed("priority", {0: 2, -1: 1}, 0).mixed("tenant", {"night": 1, "chat": 3}, 0)
    engine = replica(*flags.split(), "--max-num-seqs=12", kv_tokens=kv_tokens, block_size=32)
    parking, parked = Coasting(trace, engine), []
    parking._may_coast = False
    (lot,), (scheduler,) = parking._lots, parking.schedulers
    scheduler.schedule = lambda schedule=scheduler.schedule: parked.append(len(lot)) or schedule()
    assert parking.run().records == Simulation(trace, engine).run().records
    assert max(parked) > 3 and scheduler.kv_cache_manager.usage == 0


@pytest.mark.slow
def test_coasting_leaves_a_full_cache_to_the_scheduler():
    trace = Trace(np.zeros(6), np.full(6, 200), np.full(6, 700))
    small = replica("--max-model-len", "1024", kv_tokens=3072)
    full, coasted = (kind(trace, small).run() for kind in (Simulation, Coasting))
    assert coasted.preemptions == full.preemptions > 0
    assert coasted.duration == pytest.approx(full.duration, rel=0.01)


@pytest.mark.each_vllm
@pytest.mark.parametrize(
    ("flags", "ranks"),
    [(OURS, 2), (flag("speculative-config", method="mtp", num_speculative_tokens=3).split(), 1)],
    ids=["ranks", "drafts"],
)
def test_skipping_idle_kv_accounting_changes_no_time(flags, ranks):
    trace = synthetic(12, 0).scaled(0.2, 0.5).at_rate(30)
    small = {"kv_tokens": 1536, "block_size": 32, "enable_expert_parallel": True}
    engine = replica(*flags, data_parallel_size=ranks, **small)
    full, quick = (kind(trace, engine).run() for kind in (Simulation, Coasting))
    assert (quick.records, quick.kv_usage) == (full.records, full.kv_usage)
    assert max(used for _, used in full.kv_usage) > 0.5


def tuner_on(profile, ranks=1):
    line = parse_simulated_line(OURS)
    return Tuner(line, make_replica(line, profile), Costs(profile, ranks))


def test_the_tuning_climbs_a_ridge_on_which_neither_option_helps_alone():
    tuner, tried = tuner_on(PROFILE), []
    if not any(INTERVAL in each for each in tuner.neighbours({BUDGET: 512})):
        pytest.skip("this vLLM has no prefill interval")

    def score(tuning, _):
        tried.append(tuning)
        interval = tuning.get(INTERVAL, 1)
        on_the_ridge = tuning[BUDGET] == 512 * interval and len(tuning) <= 2
        return on_the_ridge * min(interval, 16 - interval)

    assert climb([{BUDGET: 512}], tuner.neighbours, score) == ({BUDGET: 4096, INTERVAL: 8}, 8)
    assert len({str(sorted(each.items())) for each in tried}) == len(tried) < 60


@pytest.mark.each_vllm
def test_every_vllm_has_a_line_to_start_from_and_is_offered_its_threshold():
    tuner = tuner_on(PROFILE)
    (start,) = tuner.starts(synthetic(50, 0), TARGET.tpot, TARGET.ttft)
    assert set(start) == {BUDGET}
    assert {BUDGET: 512, "long_prefill_token_threshold": 256} in tuner.neighbours({BUDGET: 512})


def test_vllm_is_offered_an_interval_where_prefill_has_a_fixed_cost_and_its_hold_on_ranks():
    def starts(ranks=1, **changes):
        profile = PROFILE.model_copy(update={"data_parallel_size": ranks, **changes})
        return tuner_on(profile, ranks).starts(synthetic(50, 0), TARGET.tpot, TARGET.ttft)

    if not hasattr(parse_simulated_line([]), HOLD):
        pytest.skip("this vLLM has no prefill hold")
    assert not any(INTERVAL in each or HOLD in each for each in starts())
    assert starts(prefill_floor_ms=160)[0][INTERVAL] >= 6
    assert any(HOLD in each for each in starts(4, prefill_floor_ms=160, experts_ms=5))


def test_each_tenant_is_scored_by_its_own_target_and_background_work_by_none():
    def served(tenant, ttft):
        times = {"outcome": Outcome.COMPLETED, "output_tokens": 1, "token_times": [ttft]}
        return Record(0, 1, 1, tenant, **times)

    tenants = {"chat": Tenant(target=Target(1, 1, max_ttft=20)), "night": Tenant(background=True)}
    goal = Goal(Target(5, 1), tenants)
    records = [*[served(None, 3)] * 18, served("chat", 0.5), served("night", 900)]
    assert goal.score(records) == (1, {}, 3, False)
    late = goal.score(with_a_miss := [*records, served("chat", 3)])
    assert late == (0.95, {"chat": 0.5}, 3, False) and not late.is_met
    lenient = tenants | {"chat": Tenant(target=Target(1, 1, attainment=0.5))}
    assert replace(goal, tenants=lenient).score(with_a_miss).is_met
    assert goal.score([served("chat", 21)]).is_overdue


def steady_with_a_burst(count, first, length, speed):
    means = np.repeat([0.5, 0.5 / speed, 0.5], [first, length, count - first - length])
    gaps = np.random.default_rng(0).exponential(means)
    return Trace(np.cumsum(gaps) - gaps[0], np.full(count, 1000), np.full(count, 50))


def test_a_rare_burst_gives_the_worst_wait_and_is_not_taken_for_typical():
    trace = steady_with_a_burst(5000, 3000, 100, speed=50)
    sample = take_sample(Part(trace, 0, 1), COSTS, TARGET, 400)
    burst = worst_burst(sample, COSTS, TARGET.tpot, rate=2)
    typical, worst = np.searchsorted(trace.arrivals, [sample.typical.start, burst.start])
    assert not 2600 < typical < 3100 and 2700 <= worst <= 3000
    assert np.diff(burst.trace.arrivals) == pytest.approx(np.diff(trace.arrivals[worst:][:400]))


def test_a_long_trace_is_planned_for_its_busiest_hour():
    trace = steady_with_a_burst(200_000, 90_000, 30_000, speed=3)
    hour = busiest_hour(trace, COSTS)
    assert trace.arrivals[90_000] - 60 < hour.start < trace.arrivals[120_000] - 3540
    assert hour.factor == pytest.approx(6 / trace.rate, rel=0.03)


@pytest.mark.slow
def test_a_rate_is_not_held_if_the_queue_grows_however_loose_the_target():
    trace, engine = synthetic(100, 0).scaled(1, 0.1), replica()
    run = Simulation(trace.repeated(5).at_rate(np.inf), engine).run()
    most, anything = len(run.records) / run.duration, Goal(Target(1e6, 1e6))
    assert whole(trace).holds(most * 0.9, engine, anything, 0)
    assert not whole(trace).holds(most * 1.06, engine, anything, 0)


@pytest.mark.parametrize(
    ("gains", "is_steady"), [((0.04, 0.015), True), ((0.015, 0.015), False), ((0.2, 0.04), False)]
)
def test_long_answers_have_settled_once_their_backlog_gains_little_and_ever_less(gains, is_steady):
    def lap(number, gain):
        written = [number + 0.5] * round(1000 * (1 - gain))
        return Record(number, 1, 1000, token_times=written)

    records = [*map(lap, (0, 1), gains), lap(2, 0)]
    assert trial._is_steady(records, Goal(TARGET), 1, 2) is is_steady


@pytest.mark.slow
def test_vllm_gets_its_best_budget_and_both_rates_hold_in_a_full_simulation(monkeypatch):
    monkeypatch.setattr(trial, "_REQUESTS", 0)  # three laps, as below
    trace = synthetic(120, 1).scaled(1.5, 0.2)
    keys = {"enabled": True, "chunked_prefill_enabled": True, "constraints": "engine"}
    keys["slo"] = {"ttft_ms": 2000, "tpot_ms": 50}
    line = parse_simulated_line(
        ["--additional-config", json.dumps({"ascend_scheduler_config": keys})]
    )
    sizing = Sizing(whole(trace), line, make_replica(line, PROFILE))
    ours, vllm = sizing.ours(), sizing.vllm()

    def last_lap(engine, rate):
        records = Simulation(trace.at_rate(rate).repeated(3), engine).run().records
        return np.mean([record.meets(TARGET) for record in records[-len(trace) :]])

    assert last_lap(sizing.replica, ours.load) >= 0.87
    assert last_lap(sizing.tuner.replica(vllm.tuning), vllm.load) >= 0.87
    others = (sizing.tuner.replica({BUDGET: tokens}) for tokens in BUDGETS)
    assert all(last_lap(other, vllm.load * 1.1) < 0.9 for other in others)


@pytest.mark.slow
def test_plan_gives_a_launch_line_that_passes(briefly, qwen, capsys, tmp_path):
    words = "plan --requests 30 --output-scale 0.02 --rate 90 --profile 70b-8xh200"
    words += " --ttft-ms 2000 --tpot-ms 50"
    more = ["--model", qwen, "--max-model-len", "20000", "--html", str(tmp_path / "page")]
    code, (plan,), _ = planned(capsys, words, *more)
    for side in (plan, plan["vllm"]):
        assert side["replicas"] == np.ceil(90 / side["rate_per_replica"]) == side["cards"] / 8
    assert code == 0 and plan["attainment"] >= 0.9 and plan["one_replica_must_shed"] > 0.3
    assert plan["verdict"][:6] in (tmp_path / "page").read_text().partition("<table")[0]
    checked = check_line(shlex.split(plan["launch_line"])[2:], Device.NPU)
    assert (checked["errors"], checked["tpot_ms"]) == ([], 50)
    assert (checked["tensor_parallel_size"], checked["prefix_caching"]) == (8, True)


@pytest.mark.slow
def test_a_target_that_is_not_given_is_swept(briefly, capsys):
    code, plans, _ = planned(capsys, f"{SHORT} --tpot-ms 200")
    ttfts, rates = ([plan[key] for plan in plans] for key in ("ttft_ms", "rate_per_replica"))
    assert code == 0 and ttfts[0] < ttfts[1] < ttfts[2] and 0 < rates[0] < rates[2]
    assert {plan["tpot_ms"] for plan in plans} == {200}


@pytest.mark.slow
def test_a_decode_node_that_speculates_is_planned_and_its_line_states_no_acceptance(
    briefly, capsys
):
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    stated = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.9, 0.8]}
    # A plain decode takes 15 ms, and a long prompt 400.
    words = f"{SHORT} --output-scale 0.1 --max-num-seqs 8 --ttft-ms 200 --tpot-ms 14"
    words += node("kv_consumer") + flag("speculative-config", **drafts, **stated)
    code, (plan,), _ = planned(capsys, words)
    assert code == 0 and plan["vllm"]["num_speculative_tokens"] > 0
    line = shlex.split(plan["launch_line"])
    assert json.loads(line[line.index("--speculative-config") + 1]) == drafts
    assert "kv_consumer" in plan["launch_line"]


@pytest.mark.slow
def test_cards_are_split_in_every_way_that_fits(briefly, capsys, tmp_path):
    # 90 GB of experts, which no single card holds.
    (tmp_path / "config.json").write_text(json.dumps(EXPERTS | {"n_routed_experts": 1024}))
    model = tmp_path
    words = f"{SHORT} --output-scale 0.02 --ttft-ms 300 --tpot-ms 200 --max-model-len 20000"
    page = tmp_path / "page.html"
    assert main(f"{words} --model {model} --card 910b --cards 2 --html {page} --json".split()) == 0
    result = json.loads(capsys.readouterr().out)
    sizes = [(p["tensor_parallel_size"], p["data_parallel_size"]) for p in result["plans"]]
    assert sizes == [(2, 1), (1, 2)]
    best = result["splits"]["best"]
    assert best["rate_per_replica"] == max(plan["rate_per_replica"] for plan in result["plans"])
    assert "Our best split of 2 cards" in page.read_text().partition("<table")[0]
    line = result["plans"][1]["launch_line"]
    assert "--data-parallel-size 2 --enable-expert-parallel" in line
    assert check_line(shlex.split(line)[2:], Device.NPU)["errors"] == []

    assert main(f"{words} --model {model} --card 910b --cards 1".split()) == 2
    assert "It fits with --tensor-parallel-size 2" in capsys.readouterr().err


def test_a_target_out_of_reach_is_told_with_one_that_is_not(capsys):
    code, (plan,), warnings = planned(capsys, f"{SHORT} --ttft-ms 2000 --tpot-ms 10")
    assert (code, plan["rate_per_replica"]) == (1, 0)
    assert "cannot meet the target" in warnings and "TPOT 17 ms" in plan["verdict"]


@pytest.mark.slow
def test_a_plan_says_whether_more_cards_for_each_replica_would_meet_the_target(
    briefly, capsys, tmp_path
):
    def verdict(words):
        code, (plan,), _ = planned(capsys, f"{SHORT} --output-scale 0.02 {words}")
        assert code == 1
        return plan["verdict"]

    assert "may meet it: 2 cards for each" in verdict("--ttft-ms 3000 --tpot-ms 12")
    fixed = verdict("--ttft-ms 50 --tpot-ms 100")
    assert "up to 8, would not meet it" in fixed and "Any step with prefill takes" in fixed
    (tmp_path / "config.json").write_text(
        json.dumps(
            {
                "architectures": ["Qwen2ForCausalLM"],
                "model_type": "qwen2",
                "num_key_value_heads": 8,
                "intermediate_size": 12_288,
            }
        )
    )
    estimated = verdict(f"--ttft-ms 3000 --tpot-ms 7 --model {tmp_path} --card a100")
    assert re.search(r"would meet it: with 2 cards .*-tp 2.* holds [\d.]+ requests/s", estimated)


@pytest.mark.slow
def test_separate_nodes_share_one_target_and_their_lines_pass(briefly, qwen, capsys, tmp_path):
    words = f"{SHORT} --output-scale 0.02 --rate 40 --ttft-ms 2000 --tpot-ms 50 --model {qwen}"
    words += f" --decode-profile 32b-4x910b --max-model-len 20000 --html {tmp_path}/page --json"
    assert main(words.split()) == 2 and "a multiple of" in capsys.readouterr().err
    words += " --profile 32b-8x910b"
    assert main(words.split()) == 0
    result = json.loads(capsys.readouterr().out)
    nodes, (together,) = result["nodes"], result["plans"]
    prefill, decode = nodes["prefill"], nodes["decode"]
    assert prefill["ttft_ms"] + decode["ttft_ms"] == pytest.approx(2000)
    assert min(prefill["attainment"], decode["attainment"]) >= 0.95 and nodes["attainment"] >= 0.9
    assert nodes["cards"] == 8 * prefill["replicas"] + 4 * decode["replicas"]
    cards = min(together["cards"], together["vllm"]["cards"])
    assert nodes["verdict"].startswith("Use separate" if nodes["cards"] < cards else "Run prefill")
    for side, role in ((prefill, "kv_producer"), (decode, "kv_consumer")):
        checked = check_line(shlex.split(side["launch_line"])[2:], Device.NPU)
        assert (checked["errors"], checked["ttft_ms"]) == ([], side["ttft_ms"])
        assert role in side["launch_line"] and role in (tmp_path / "page").read_text()
        assert '"decode": {"dp_size": 1, "tp_size": 4}' in side["launch_line"]


def test_a_slow_transfer_counts_in_the_ttft(briefly, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(Sizing, "vllm", lambda _: None)
    slow = PROFILE.model_copy(update={"transfer_us": 5000})
    (tmp_path / "slow.json").write_text(slow.model_dump_json())
    words = f"{SHORT} --output-scale 0.02 --ttft-ms 2000 --tpot-ms 50 --disaggregate"
    assert main([*words.split(), "--profile", f"{tmp_path}/slow.json"]) == 0
    assert "because of the decode node" in capsys.readouterr().out


TEAMS = {
    "chat": {"slo": {"ttft_ms": 600, "tpot_ms": 40, "attainment": 0.95}},
    "<b>agents": {"slo": {"ttft_ms": 5000, "tpot_ms": 80}},
    "night": {"background": True},
}


def teams(tmp_path):
    """Three teams and some requests of none, with the night's jobs in one batch."""
    rows = [f"{n / 2},300,12,{['chat', 'chat', '<b>agents', ''][n % 4]}" for n in range(40)]
    rows += ["5.1,6000,5,night"] * 6
    (tmp_path / "trace.csv").write_text("timestamp,input_length,output_length,tenant\n")
    with (tmp_path / "trace.csv").open("a") as file:
        file.write("\n".join(rows))
    keys = SLO["ascend_scheduler_config"] | {"tenants": TEAMS}
    return f"{tmp_path}/trace.csv --time-unit s" + flag(
        "additional-config", ascend_scheduler_config=keys
    )


@pytest.mark.slow
def test_night_jobs_beside_chat_make_it_worth_switching(briefly, capsys, tmp_path):
    words = f"plan {teams(tmp_path)} --rate 20 --spare --html {tmp_path}/page"
    code, (plan,), _ = planned(capsys, words)
    assert code == 0 and plan["verdict"].startswith(("Switch,", "Switch:"))
    assert plan["tenants"]["tenant chat"] >= 0.95 and plan["tenants"]["tenant night"] is None
    needed = np.ceil(20 / plan["rate_per_replica"])
    assert plan["replicas"] == needed + 1
    assert 20 * (1 + plan["growth"]) == pytest.approx(needed * plan["rate_per_replica"])
    page = (tmp_path / "page").read_text()
    shares = [plan["attainment"], *plan["tenants"].values()]
    shares += [plan["vllm"].get("attainment"), *plan["vllm"].get("tenants", {}).values()]
    in_tables = set(re.findall(r"<td>([\d.]+\.\d%)", page))
    assert in_tables == {f"{share:.1%}" for share in shares if share is not None}
    assert "no tenant" in page and "<b>" not in page


def test_simulate_judges_each_tenant_by_its_own_target(capsys, tmp_path):
    assert main(f"simulate {teams(tmp_path)} --against vllm:2048 --json".split()) == 0
    ours, vllm = json.loads(capsys.readouterr().out)
    classes = {part["name"]: part for part in ours["classes"]}
    assert {name: part["target"] for name, part in classes.items()} == {
        "tenant <b>agents": "5000/80",
        "tenant chat": "600/40",
        "tenant night": None,
        "no tenant": "3000/60",
    }
    assert ours["completed"] == vllm["completed"] == 46
    assert ours["ttft_ms"]["max"] < 1000 < classes["tenant night"]["ttft_ms"]["max"]
    assert ours["short"] == {} and vllm["short"]["chat"] < 0.95


def test_vllm_ranks_by_the_priorities_that_clients_sent_and_by_no_others(capsys):
    def urgent_ttft(mix):
        keys = SLO["ascend_scheduler_config"] | {"tenants": {"a": {"priority": -1}}}
        words = f"simulate --requests 30 --output-scale 0.02 --rate 500 --against vllm:512 {mix}"
        main(f"{words} --json {flag('additional-config', ascend_scheduler_config=keys)}".split())
        first, second = json.loads(capsys.readouterr().out)[1]["classes"]
        return first["ttft_ms"]["max"] / second["ttft_ms"]["max"]

    assert urgent_ttft("--priority-mix=-1:1,0:3") < 0.5 < urgent_ttft("--tenant-mix a:1,b:3")
    ranked = synthetic(50, 0).mixed("priority", {0: 1, 1: 1}, 0)
    (start,) = (tuner := tuner_on(PROFILE)).starts(ranked, TARGET.tpot, TARGET.ttft)
    assert tuner.replica(start).config.scheduler_config.policy == "priority"
    assert {BUDGET: start[BUDGET]} in tuner.neighbours(start)


def test_the_time_left_is_that_of_the_slowest_search_or_of_all_that_wait():
    quarter_done, done, not_begun = (100, 110, 0.25), (100, 108, 1), (0, 0, 0)
    assert seconds_left([(100, 0, 0)], 2, now=112) is None
    assert seconds_left([quarter_done, done], 2, now=112) == 28
    assert seconds_left([quarter_done, *[not_begun] * 3], 2, now=112) == (28 + 3 * 40) / 2


def test_keys_count_in_either_of_their_two_places(capsys):
    nested = {"ascend_scheduler_config": {"slo": {"ttft_ms": 7, "tpot_ms": 9}}}
    keys = {"ascend_scheduler_config": {"enabled": True}, "ascend_turbo_graph_config": nested}
    _, (plan,), _ = planned(capsys, f"{SHORT} --tpot-ms 1" + flag("additional-config", **keys))
    assert (plan["ttft_ms"], plan["tpot_ms"]) == (7, 1)


def test_background_tenants_stay_in_the_load(capsys):
    config = json.dumps({"ascend_scheduler_config": {"tenants": {"night": {"background": True}}}})
    words = "plan --requests 200 --tenant-mix chat:1,night:1 --ttft-ms 1 --tpot-ms 1"
    _, (plan,), _ = planned(capsys, words, "--additional-config", config)
    assert plan["sample"]["requests"] == 200


@pytest.mark.slow
def test_agents_are_planned_as_users_with_the_range_that_the_profiles_error_implies(
    briefly, capsys
):
    words = "plan synthetic-agents --users 100 --requests 24 --ttft-ms 400 --tpot-ms 60"
    words += " --max-pause 0.1 --prompt-scale 0.25 --output-scale 0.03"
    code, (plan,), _ = planned(capsys, words)
    for side in (plan, plan["vllm"]):
        assert side["replicas"] == np.ceil(100 / side["users_per_replica"])
        assert side["turns_per_min"] > side["users_per_replica"] and side["attainment"] >= 0.9
    least, most = plan["range_per_replica"]
    assert code == 0 and least <= plan["users_per_replica"] <= most and least < most
    none, small, large = plan["users_by_host_gib"].values()
    assert plan["users_per_replica"] == none <= small <= large


@pytest.mark.parametrize(("misses", "is_held"), [(6, True), (7, False)])
def test_users_are_held_at_exactly_their_attainment(misses, is_held):
    class Missing(Goal):
        def score(self, records, now=np.inf):
            missed = sum(record.outcome is Outcome.COMPLETED for record in records[:misses])
            share = 1 - missed / max(1, len(records))
            return Score(share, {"*": share} if share < 0.9 - 1e-9 else {}, 0, False)

    sessions = Sessions.of(synthetic_agents(10, 0).scaled(0.05, 0.02), np.inf)
    held = trial.Users(sessions, COSTS, 60).holds(2, replica(), Missing(TARGET), 0)
    assert bool(held) is is_held


def test_a_plan_says_when_its_profile_is_only_estimated_and_what_its_error_may_cost():
    plan = replace(plan_of(4, 6, 4, source="estimated from a config", error=0.2), spread=(3.5, 12))
    assert "only estimated" in plan.doubt
    assert "off by 20%" in plan.doubt and "from 3.5 to 12 requests/s" in plan.doubt
    assert "you need 4 to 16 cards" in plan.doubt
    assert plan_of(4, 6, 4, source="fitted to 900 steps").doubt is None


@pytest.mark.parametrize(
    ("ours", "vllm", "words"),
    [
        (6, 4, ["Switch, and save 4 cards", "50% more", "8 cards and not 12", "19 s", "4.0 s"]),
        (30, 20, ["Switching saves no card yet", "4 cards either way"]),
        (4.1, 3.95, ["Switching is not worth it", "--max-num-batched-tokens 512"]),
        (3, 4, ["Switching is not worth it"]),
        (0, 4, ["Switching is not worth it: only vLLM"]),
        (4, 0, ["Switch: vLLM meets this target at no load", "12 cards"]),
        (0, 0, ["Neither scheduler"]),
    ],
)
def test_the_verdict(ours, vllm, words):
    verdict = plan_of(4, ours, vllm).verdict
    assert verdict.startswith(words[0]) and all(part in verdict for part in words)


def plan_of(cards, ours, vllm, **changes):
    profile = PROFILE.model_copy(update={"tensor_parallel_size": cards, **changes})
    found = Capacity(ours, Held(0.9, 19, 64, ours), 64, profile)
    stock = Capacity(vllm, Held(0.9, 4, 64, vllm), 64, profile, {BUDGET: 512})
    traffic = replace(whole(synthetic(20, 0)), costs=Costs(profile))
    return Plan(traffic, Goal(TARGET), 12, found if ours else None, stock if vllm else None)


def test_our_best_split_is_held_against_vllms_own_best():
    splits = Splits(4, [plan_of(1, 0, 0), plan_of(2, 4.1, 2), plan_of(4, 7, 8)])
    assert "2 replicas with -tp 2. It holds 8.2 requests/s" in splits.verdict
    assert splits.best.verdict.startswith("Switching is not worth it")
    assert "Stay with vLLM, at -tp 4 --max-num-batched-tokens 512" in splits.best.verdict
