"""Random traffic, aborts and resets in a small cache, with every invariant checked at each step.

python -m tests.support.chaos STEPS
"""

import random
import sys
from collections import Counter

from vllm.v1.request import RequestStatus

from ascend_serving.traces.run import Outcome
from tests.support.harness import MODES, Watched, ours, trace

SEATS, QUOTA = 6, 2
# Few, since building a configuration costs more than running it.
LINES = [
    (mode, policy, eviction, ("--async-scheduling", "--no-async-scheduling")[(i + j) % 2], order)
    for i, (mode, order) in enumerate(
        [("whole", "prefix"), ("chunked", "shortest"), ("slo", "deadline")]
    )
    for j, (policy, eviction) in enumerate(
        [("fcfs", "reuse"), ("priority", "partition"), ("wfq", "weighted"), ("priority", "lru")]
    )
]


def run_once(seed, requests=40):
    """Returns how often each thing happened."""
    rng = random.Random(seed)
    mode, policy, eviction, overlap, order = LINES[seed % len(LINES)]
    replica = ours(
        f"{overlap} --max-num-seqs {SEATS} --max-model-len 3072 --enable-prefix-caching",
        kv_tokens=4200,
        policy=policy,
        order=order,
        admission={"new_token_ratio": 0 if policy != "wfq" else "auto"},
        overload={"max_queued_requests": 20, "max_wait_ms": 40_000},
        tenants={"a": {"max_running": QUOTA, "max_queued": 6, "kv_share": 0.3}, "b": {"weight": 3}},
        cache={"eviction": eviction, "session_ttl_s": 3},
        **MODES[mode],
    )

    def each(*values):
        return rng.choices(values, k=requests)

    span = requests * rng.uniform(0.1, 1.5)
    rows = sorted(
        (rng.uniform(0, span), rng.randint(1, longest), rng.randint(1, 250))
        for longest in each(300, 1200, 2800)
    )
    workload = trace(
        *rows,
        prefixes=each([], [1], [1, 2], [1, 3, 4], [5, 6]),
        tenant=each("a", "b", "c", None),
        priority=each(0, 0, 1, -2),
        session=each(None, "s"),
    )
    run, aborted, seen = Watched(workload, replica), set(), Counter()
    scheduler, reset_at = run.scheduler, 0
    with run.clock():
        while run.advance():
            check_step(run)
            # A request that a reset preempted may start again in the step that reports it.
            if len(run.steps) != reset_at + 1:
                assert not any(step.preempted & set(step.tokens) for step in run.steps[-1:])
            if rng.random() < 0.004 and scheduler.requests:
                victim = rng.choice(list(scheduler.requests))
                scheduler.finish_requests(victim, RequestStatus.FINISHED_ABORTED)
                aborted.add(int(victim))
            if rng.random() < 0.001:
                seen["resets"] += scheduler.reset_prefix_cache(overlap.startswith("--no"))
                reset_at = len(run.steps)

    run.assert_nothing_held()
    assert scheduler.reset_prefix_cache() and not +scheduler.cache._queue.order.cached
    assert not (scheduler.cache._live or scheduler.cache._queue.order._wanted)
    for index, (record, row) in enumerate(zip(run.records, rows, strict=True)):
        if index not in aborted and record.outcome is not Outcome.REJECTED:
            assert (record.outcome, record.output_tokens) == (Outcome.COMPLETED, row[2])
    return seen + Counter(
        steps=len(run.steps),
        aborts=len(aborted),
        preemptions=sum(len(step.preempted) for step in run.steps),
        rejections=scheduler.rejected.total(),
        evictions=scheduler.cache._queue.order.evicted.total(),
    )


def check_step(run):
    scheduler, policy = run.scheduler, run.scheduler.planner
    for step in run.steps[-1:]:
        assert sum(step.tokens.values()) <= policy.settings.step_tokens
    assert sum(scheduler.get_request_counts()) == len(scheduler.requests)
    running = {request.request_id for request in scheduler.running}
    assert running == {job.id for job in (*policy.prefilling, *policy.decoding)}
    assert len(running) <= SEATS
    assert sum(run.records[int(i)].tenant == "a" for i in running) <= QUOTA

    # Each block is free once, or else counted once for each of its holders.
    manager = scheduler.kv_cache_manager
    holders = Counter(block for i in running for block in manager.get_block_ids(i)[0])
    blocks = [block for block in manager.block_pool.blocks if not block.is_null]
    assert all(block.ref_cnt == holders[block.block_id] for block in blocks)
    assert all(block.block_hash for block in blocks if block.ref_cnt > 1)
    free = sorted(
        block.block_id for block in manager.block_pool.free_block_queue.get_all_free_blocks()
    )
    assert free == [block.block_id for block in blocks if not block.ref_cnt]


if __name__ == "__main__":
    total, seed = Counter(), 0
    while total["steps"] < int(sys.argv[1]):
        total += run_once(seed, requests=150)
        seed += 1
    print(f"Every invariant held in {seed} runs:", dict(total))
