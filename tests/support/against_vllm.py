"""Draw a device, traffic, settings and engine features, and run both real schedulers on them.

python -m tests.support.against_vllm FIRST_SEED COUNT
"""

import random
import sys
from collections import Counter
from dataclasses import replace

from vllm.v1.core.sched.scheduler import Scheduler

from ascend_serving.bench.run import Outcome
from ascend_serving.scheduler.job import NO_TARGET, Target
from ascend_serving.scheduler.settings import OrderName, PolicyName
from tests.support.features import Extras, Featured, Features, equipped, with_policy
from tests.support.harness import DEVICES, ours, stock, trace

MAX_LENGTH, SEATS, REQUESTS = 4096, 6, 14
VLLM_STEPS = 8000  # it can preempt a request and start it again for ever


def draw_features(rng):
    def sometimes(*values):
        return rng.choice(values) if rng.random() < 0.35 else None

    layers = rng.choice(["full", "full", "mamba", "window"])
    block = rng.choice([256, 528, 1040] if layers == "mamba" else [32, 128])
    drafts = sometimes(1, 3) or 0
    # The least pool that vLLM starts with holds one request of the longest length.
    longest = -(-MAX_LENGTH // block)
    least = longest + {"full": 0, "mamba": 2 + drafts, "window": longest + 1}[layers]
    return Features(
        layers=layers,
        block=block,
        blocks=int(least * rng.choice([1, 1, 1.5, 6])),
        budget=MAX_LENGTH,
        drafts=drafts,
        encoder_cache=sometimes(1200) or 0,
        max_loras=sometimes(1, 2) or 0,
        kv_role=sometimes("kv_consumer", "kv_both") if layers != "mamba" else None,
    )


def draw_extras(rng, features, prompt):
    def sometimes(value, otherwise=None):
        return value if rng.random() < 0.2 else otherwise

    images, offset = [], rng.randint(0, 200)
    while features.encoder_cache and rng.random() < 0.7:
        length = rng.choice([100, 700, 1200])
        if offset + length < prompt:
            images.append((offset, length, f"{length} {rng.randint(0, 3)}"))
        offset += length + rng.randint(0, 50)
    remote = features.kv_role and not images and rng.random() < 0.6
    return Extras(
        images=tuple(images),
        lora=rng.randint(0, 3) if features.max_loras else 0,
        remote_tokens=rng.choice([prompt - 1, prompt // 256 * 128]) if remote else 0,
        load_seconds=rng.choice([None, 0.01, 0.3]),
        ask_again_seconds=sometimes(0.3, 0) if features.kv_role else 0,
        grammar_seconds=sometimes(rng.uniform(0, 0.2)),
        abort_after=sometimes(sometimes(rng.uniform(0, 2))),
        limited=rng.random() < 0.5,
        keys=sometimes({"ttft_ms": rng.choice([1, 300]), "tpot_ms": rng.choice([1, 25])}, {}),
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
    }


class Checked(Featured):
    """Holds each of our steps against what vLLM's own `schedule()` would have done instead."""

    def _execute(self, output):
        scheduler, policy = self.scheduler, self.scheduler.planner
        assert output.total_num_scheduled_tokens <= policy.settings.step_tokens
        assert sum(scheduler.get_request_counts()) == len(self.requests)
        # With no block to be had, vLLM itself preempts or skips a decode.
        if self.features.drafts and scheduler.view.free_blocks() and not output.preempted_req_ids:
            skipped = [job for job in policy.decoding if job.id not in output.num_scheduled_tokens]
            assert all(self._is_ending(self.requests[job.id]) for job in skipped)
        # The stated holds: room is kept for KV that is on its way, and refusals go out first.
        held = output.preempted_req_ids or policy._loading or policy._shed
        busy = any(step.output.total_num_scheduled_tokens for step in self._in_flight)
        if not (output.total_num_scheduled_tokens or busy or held):
            assert not self._vllm_would_schedule(), f"idle, with the limit {policy.limit}"
        return super()._execute(output)

    def _is_ending(self, request):
        last = min(request.num_prompt_tokens + request.max_tokens, MAX_LENGTH) - 1
        return request.num_computed_tokens + self.features.drafts >= last

    def _vllm_would_schedule(self):
        scheduler = self.scheduler
        scheduler.grants, scheduler.default_grant = {}, None
        with scheduler.offering([], sorted(scheduler.waiting, key=lambda r: r.arrival_time)):
            output = Scheduler.schedule(scheduler)
        return output.total_num_scheduled_tokens


def run_once(seed):
    """Returns how often each thing happened."""
    rng = random.Random(seed)
    features = draw_features(rng)
    span = rng.choice([0.1, 2, 8])
    rows = sorted(
        (rng.uniform(0, span), prompt, rng.randint(1, min(60, MAX_LENGTH - prompt)))
        for longest in rng.choices([200, 1500, 4080], k=REQUESTS)
        for prompt in [rng.randint(longest // 2, longest)]
    )
    extras = {index: draw_extras(rng, features, row[1]) for index, row in enumerate(rows)}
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

    theirs = Featured(workload, equipped(stock(flags), features), features, extras, seed)
    theirs.profile = profile
    with theirs.clock():
        while len(theirs.steps) < VLLM_STEPS and theirs.advance():
            pass
    replica = with_policy(equipped(ours(flags), features), **draw_settings(rng, features))
    run = Checked(workload, replace(replica, profile=profile), features, extras, seed)
    result = run.run()

    run.assert_nothing_held()
    for index, (record, other) in enumerate(zip(run.records, theirs.records, strict=True)):
        if record.outcome is Outcome.COMPLETED:
            assert record.output_tokens == rows[index][2]
        elif index not in run.aborted:
            assert "never_fits" in record.error, record
            assert other.outcome is not Outcome.COMPLETED, f"vLLM finished request {index}"
    return Counter(
        steps=len(run.steps),
        aborts=len(run.aborted),
        preemptions=result.preemptions,
        never_fit=run.scheduler.rejected.total(),
        hung_vllm=len(theirs.requests) + sum(r.outcome is Outcome.ERROR for r in theirs.records),
    )


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    total = Counter()
    for seed in range(first, first + count):
        try:
            total += run_once(seed)
        except Exception as error:
            total["failed"] += 1
            print(f"seed {seed}: {error!r}", flush=True)
    print(f"{count - total['failed']} of {count} runs held:", dict(total))
    sys.exit(bool(total["failed"]))
