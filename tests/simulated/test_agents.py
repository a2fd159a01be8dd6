"""Long contexts on a device where any prefill has a fixed cost, in simulation."""

from dataclasses import replace

from tests.support.harness import PLAIN, ours, stock, trace, watch

DEVICE = PLAIN.model_copy(
    update={"floor_ms": 2, "base_ms": 8, "token_us": 22, "context_ns": 48, "pair_ns": 2.7}
    | {"experts_ms": 14, "prefill_floor_ms": 150, "tile": 1, "kv_tokens": 3_000_000}
)
FLAGS, SLO = "--max-model-len 131072", {"ttft_ms": 5000, "tpot_ms": 80}


def run_on_device(replica, *rows, **changes):
    return watch(trace(*rows), replace(replica, profile=DEVICE.model_copy(update=changes)))


def test_small_turns_are_on_time_beside_a_cold_prompt_where_decodes_fill_the_tpot():
    answers = [(2 * n, 10_000, 900) for n in range(6)]
    turns = [(21 + 2 * n, (61, 300, 800)[n % 3], 2) for n in range(12)]
    rows = *answers, (20, 50_000, 2), *turns
    run = run_on_device(ours(FLAGS, slo=SLO), *rows, context_ns=900)
    assert all(record.tpot > 0.06 and record.token_times[-1] > 45 for record in run.records[:6])
    assert max(record.ttft for record in run.records[-12:]) < 5 < run.records[6].ttft < 50


def test_a_cold_prompt_on_a_nearly_idle_server_takes_about_as_long_as_under_vllm():
    rows = (0, 30_000, 900), (5, 128_000, 2)
    theirs, run = (
        run_on_device(replica, *rows).records[-1].ttft
        for replica in (stock(f"{FLAGS} --max-num-batched-tokens 2048"), ours(FLAGS, slo=SLO))
    )
    assert run < 1.2 * theirs
