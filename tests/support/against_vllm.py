"""Draw a device, traffic, settings and engine features, and run both real schedulers on them.

python -m tests.support.against_vllm FIRST_SEED COUNT [BASE]

BASE is one of vllm-ascend's schedulers, which both then run on. It needs scripts/test-npu-stack.
"""

import gc
import os
import random
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from unittest import mock

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from ascend_serving.config.modelarts.ascend_keys import RECOMPUTE
from ascend_serving.engine.compat.scheduler import BLOCKS_KEPT, LOAD_LIMIT
from ascend_serving.scheduler.job import NO_TARGET, Target
from ascend_serving.scheduler.settings import OrderName, PolicyName, Tenant
from ascend_serving.traces.run import Outcome
from tests.support.deployments import node
from tests.support.features import Extras, Featured, Features, equipped, with_policy
from tests.support.harness import DEVICES, ours, stock, trace

MAX_LENGTH, SEATS, REQUESTS = 4096, 6, 14
VLLM_STEPS = 8000  # it can preempt a request and start it again for ever
BALANCE = "enable_balance_scheduling"


def draw_features(rng, base):
    def sometimes(*values):
        return rng.choice(values) if rng.random() < 0.35 else None

    layers = rng.choice(["full", "full", "window"] + ["mamba"] * (base != RECOMPUTE))
    roles = {BALANCE: ["kv_both", "kv_both", None], RECOMPUTE: ["kv_consumer"]}
    role = rng.choice(roles.get(base, ["kv_consumer", "kv_both", None, None]))
    block = rng.choice([256, 528, 1040] if layers == "mamba" else [32, 128])
    drafts = sometimes(1, 3) or 0
    # The least pool that vLLM starts with holds one request of the longest length.
    longest = -(-MAX_LENGTH // block)
    least = longest + {"full": 0, "mamba": 2 + drafts, "window": longest + 1}[layers]
    least += bool(base) and layers == "mamba"  # vllm-ascend 0.23 keeps a block free beside a state
    return Features(
        layers=layers,
        block=block,
        blocks=int(least * rng.choice([1, 1, 1.5, 6])),
        budget=MAX_LENGTH,
        drafts=drafts,
        encoder_cache=(base != RECOMPUTE and sometimes(1200)) or 0,
        max_loras=sometimes(1, 2) or 0,
        kv_role=role if layers != "mamba" else None,
        offloads=rng.random() < 0.5,
        load_limits=(sometimes(1, 3), sometimes(1)),
        alignment=16 if layers == "full" and rng.random() < 0.2 else 1,
    )


def draw_extras(rng, features, prompt, base):
    def sometimes(value, otherwise=None):
        return value if rng.random() < 0.2 else otherwise

    images, offset = [], rng.randint(0, 200)
    while features.encoder_cache and rng.random() < 0.7:
        length = rng.choice([100, 700, 1200])
        if offset + length < prompt:
            images.append((offset, length, f"{length} {rng.randint(0, 3)}"))
        offset += length + rng.randint(0, 50)
    remote = features.kv_role and not images and rng.random() < 0.6
    remote_tokens = rng.choice([prompt - 1, prompt // 256 * 128]) if remote else 0
    # An older vLLM mixes a turn's last drafts into the next turn.
    streams = prompt < 3500 and not (images or features.drafts or base == RECOMPUTE)
    idles_for = sometimes(rng.uniform(0, 0.3)) if streams else None
    turns = [(rng.uniform(0, 0.3), rng.randint(1, 150)) for _ in range(rng.randint(0, 2))]
    keys = sometimes({"ttft_ms": rng.choice([1, 300]), "tpot_ms": rng.choice([1, 25])}, {})
    return Extras(
        images=tuple(images),
        lora=rng.randint(0, 3) if features.max_loras else 0,
        remote_tokens=prompt - 1 if base == RECOMPUTE else remote_tokens,
        from_prefill_node=base == RECOMPUTE or (remote_tokens == prompt - 1 and idles_for is None),
        load_seconds=rng.choice([None, 0.01, 0.3]),
        ask_again_seconds=sometimes(0.3, 0) if features.kv_role else 0,
        lookup_seconds=sometimes(0.1, 0) if features.kv_role else 0,
        turns=tuple(turns) if idles_for is not None else (),
        idles_for=idles_for,
        grammar_seconds=sometimes(rng.uniform(0, 0.2)) if idles_for is None else None,
        abort_after=sometimes(sometimes(rng.uniform(0, 2))),
        limited=rng.random() < 0.5,
        keys=keys | sometimes({"background": True}, {}),
    )


def draw_settings(rng, features):
    target = rng.choice([NO_TARGET, Target(2, 0.05, 20), Target(0.3, 0.02, 3), Target(1e-3, 1e-3)])
    # vLLM itself splits the prompts of a model with images or cached states.
    chunking = features.layers == "mamba" or bool(features.encoder_cache) or rng.random() < 0.8
    return {
        "chunking": chunking,
        "step_tokens": rng.choice([64, 512, MAX_LENGTH]) if chunking else MAX_LENGTH,
        "target": target,
        "max_gap": rng.choice([0.02, *[float("inf")] * 3]),
        "order": rng.choice(list(OrderName)),
        "policy": rng.choice(list(PolicyName)),
        "new_token_ratio": rng.choice([None, None, 0]),
        "tenants": rng.choice([{}, {"a": Tenant(max_running=rng.randint(1, 2))}]),
    }


class Checked(Featured):
    """Holds each of our steps against what vLLM's own `schedule()` would have done instead."""

    def __init__(self, *args, base=None):
        super().__init__(*args)
        self.base, self._slots, self._known = base, set(), set()

    def _execute(self, output):
        scheduler, policy = self.scheduler, self.scheduler.planner
        assert output.total_num_scheduled_tokens <= policy.settings.step_tokens
        unfinished = [request for request in self.requests.values() if not request.is_finished()]
        assert sum(scheduler.get_request_counts()) == len(unfinished)
        self._check_worker(output)
        self._check_limits(output)
        # With no block to be had, vLLM itself preempts or skips a decode.
        steps = scheduler.pause_state != PauseState.PAUSED_ALL and not output.preempted_req_ids
        if self.features.drafts and scheduler.view.free_blocks() and steps:
            skipped = [job for job in policy.decoding if job.id not in output.num_scheduled_tokens]
            assert all(self._is_ending(self.requests[job.id]) for job in skipped)
        # The stated holds: room is kept for KV that is on its way, and refusals go out first.
        held = output.preempted_req_ids or policy._loading or policy._shed
        held = held or output.finished_req_ids or scheduler.view.is_paused()
        # An aborted load keeps its blocks until it lands.
        held = held or any(request.is_finished() for request in scheduler.requests.values())
        busy = any(s.work.tokens for _, steps in self.group.in_flight for s in steps.values())
        if not (output.total_num_scheduled_tokens or busy or held):
            assert not self._vllm_would_schedule(), f"idle, with the limit {policy.limit}"
        return super()._execute(output)

    def _check_worker(self, output):
        """A runner keeps a slot for a request until it hears that it has ended or was preempted."""
        new = {request.req_id for request in output.scheduled_new_reqs}
        self._known |= new
        self._slots -= output.finished_req_ids | output.preempted_req_ids
        self._slots |= set(output.num_scheduled_tokens)
        sent_back = {each.request_id for each in getattr(output, "recomputed_reqs", None) or ()}
        assert self._slots <= self._known and len(self._slots - sent_back) <= SEATS

    def _check_limits(self, output):
        scheduler = self.scheduler
        running = Counter(self.records[int(i)].tenant for i in output.num_scheduled_tokens)
        assert running["a"] <= scheduler.planner.settings.tenant("a").max_running
        if self.base == RECOMPUTE:  # a prefill here could hang the other ranks
            assert max(output.num_scheduled_tokens.values(), default=0) <= 1 + self.features.drafts
        if LOAD_LIMIT.exists and (most := self.features.load_limits[0]):
            assert len(scheduler.planner._loading) <= most

    def _is_ending(self, request):
        last = min(request.num_prompt_tokens + request.max_tokens, MAX_LENGTH) - 1
        return request.num_computed_tokens + self.features.drafts >= last

    def _vllm_would_schedule(self):
        scheduler = self.scheduler
        scheduler.grants, scheduler.default_grant = {}, None
        free = [job for job in scheduler.planner.waiting if not scheduler.planner.quotas.holds(job)]
        offered = [self.requests[job.id] for job in sorted(free, key=lambda job: job.arrival)]
        with scheduler.offering([], offered):
            output = super(AsyncScheduler, scheduler).schedule()
        loads = any(request.status == RequestStatus.WAITING_FOR_REMOTE_KVS for request in offered)
        return output.total_num_scheduled_tokens or loads


def run_once(seed, base=None):
    """Returns how often each thing happened."""
    rng = random.Random(seed)
    features = draw_features(rng, base)
    span = rng.choice([0.1, 2, 8])
    rows = sorted(
        (rng.uniform(0, span), prompt, rng.randint(1, min(60, MAX_LENGTH - prompt)))
        for longest in rng.choices([200, 1500, 4080], k=REQUESTS)
        for prompt in [rng.randint(longest // 2, longest)]
    )
    extras = {index: draw_extras(rng, features, row[1], base) for index, row in enumerate(rows)}
    workload = trace(
        *rows,
        prefixes=[[] if extras[i].images else rng.choice([[], [1], [1, 2]]) for i in extras],
        tenant=rng.choices("ab", k=REQUESTS),
        priority=rng.choices([0, 0, -1], k=REQUESTS),
    )
    flags = f"--max-num-seqs {SEATS} --max-model-len {MAX_LENGTH} "
    flags += rng.choice(["--async-scheduling ", "--no-async-scheduling "])
    flags += rng.choice(["--enable-prefix-caching", "--no-enable-prefix-caching"])
    profile = rng.choice(list(DEVICES.values()))

    beside = base and {base: True}
    flags += node("kv_consumer") if base == RECOMPUTE else ""
    blocks_kept = rng.choice([2, 480])

    # With a limit on loads, vllm-ascend's own schedulers never start one.
    plain = replace(features, load_limits=(None, None)) if base else features
    stock_replica = equipped(stock(flags, beside=beside), plain)
    theirs = Featured(workload, stock_replica, features, extras, seed)
    theirs.profile = profile
    # At 0.23, vLLM can start more adapters than it has slots, and fail its own check. The recompute
    # scheduler spins for ever on those that it sent back, with no client left to give up.
    with theirs.clock(), suppress(AssertionError, StopIteration):
        while len(theirs.steps) < VLLM_STEPS and theirs.advance():
            pass
    replica = equipped(ours(flags, beside=beside), features)
    replica = replace(with_policy(replica, **draw_settings(rng, features)), profile=profile)
    with mock.patch.dict(os.environ, {BLOCKS_KEPT.name: str(blocks_kept)}):
        run = Checked(workload, replica, features, extras, seed, base=base)
    if pause := rng.choice([None, None, run.drain, lambda: run.pause(2.5)]):
        run.at(rng.uniform(0, span), pause)
    result = run.run()

    run.assert_nothing_held()
    seen = Counter()
    for index, (record, other) in enumerate(zip(run.records, theirs.records, strict=True)):
        turns, remote = 1 + len(extras[index].turns), extras[index].from_prefill_node
        if remote and (fetched := run.scheduler.connector.fetched_at.get(str(index))):
            assert fetched - record.arrival < blocks_kept, f"{index} was fetched from freed blocks"
        if record.outcome is Outcome.COMPLETED:
            sent_back = base == RECOMPUTE and index in run.sent_back
            assert record.output_tokens == rows[index][2] * turns or sent_back
            seen.update(turns=turns - 1, sent_back=sent_back)
        elif remote and "waited_too_long" in (record.error or ""):
            assert run.ended_at[index] - record.arrival >= blocks_kept / 2 - 1e-6
            seen["expired"] += 1
        elif index not in run.aborted:
            assert "never_fits" in record.error, record
            finished = other.outcome is Outcome.COMPLETED and index not in theirs.sent_back
            assert not finished, f"vLLM finished request {index}"
            seen["never_fit"] += 1
    return seen + Counter(
        steps=len(run.steps),
        aborts=len(run.aborted),
        preemptions=result.preemptions,
        hung_vllm=len(theirs.requests) + sum(r.outcome is Outcome.ERROR for r in theirs.records),
    )


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    if os.environ.get("NPU_STAND_INS"):
        import tests.npu.conftest  # noqa: F401
    gc.freeze()  # or most of the time goes to collections that walk all of vLLM
    total = Counter()
    for seed in range(first, first + count):
        try:
            total += run_once(seed, *sys.argv[3:])
        except Exception as error:
            total["failed"] += 1
            print(f"seed {seed}: {error!r}", flush=True)
    print(f"{count - total['failed']} of {count} runs held:", dict(total))
    sys.exit(bool(total["failed"]))
