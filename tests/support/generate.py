"""Run jobs on the real engine, one engine after another, and save their results as JSON.

A program, so that an engine's patches to torch stay out of the test process.
"""

import gc
import json
import os
import sys
import traceback
from dataclasses import replace
from itertools import count, cycle
from pathlib import Path
from unittest.mock import patch

from tests.support.prompts import NEW_TOKENS, PROMPTS

JOB_STARTS = "=== next job ==="
CHUNKED = {"chunked_prefill_enabled": True, "chunk_size": 48, "constraints": "engine"}
MODES = {
    "whole": {},
    "chunked": CHUNKED,
    "slo": CHUNKED | {"slo": {"ttft_ms": 300, "tpot_ms": 150}},
    "preempting": CHUNKED | {"admission": {"new_token_ratio": 0}},
}


def greedy(llm):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    outputs = llm.generate([{"prompt_token_ids": p} for p in PROMPTS], params, use_tqdm=False)
    return {"tokens": [list(output.outputs[0].token_ids) for output in outputs]}


def preempt_now_and_then(planner):
    """With drafts, whether memory runs out depends on the machine's timing."""
    make_plan, steps = planner.plan, count(1)

    def plan(*args, **kwargs):
        made = make_plan(*args, **kwargs)
        if next(steps) % 40 or made.displaced or len(planner.decoding) < 2:
            return made
        return replace(made, displaced=list(planner.decoding)[-1:])

    planner.plan = plan


def run(model, mode, work="greedy", draft_lengths=(), **options):
    from ascend_serving import LLM
    from tests.support import sampled_requests

    if mode == "preempting":
        options.setdefault("num_gpu_blocks_override", 9)
    gc.freeze()  # vLLM collects several times in a start, and would walk all of torch each time.
    llm = LLM(
        model,
        skip_tokenizer_init="tokenizer" not in options,
        max_model_len=256,
        max_num_seqs=8,
        kv_cache_memory_bytes=1 << 27,
        additional_config={"ascend_scheduler_config": {"enabled": True} | MODES[mode]},
        **options,
    )
    engine = llm.llm_engine.engine_core.engine_core
    schedule, preempted, drafts = engine.scheduler.schedule, [], []
    lengths, asked, turns = cycle(draft_lengths), {}, []

    def watched(*args):
        output = schedule(*args)
        preempted.extend(output.preempted_req_ids)
        turns.extend(output.num_scheduled_tokens)
        for name, tokens in output.scheduled_spec_decode_tokens.items():
            if length := sum(token >= 0 for token in tokens):  # The rest is padding.
                drafts.append({"length": length, "asked": asked.get(name, length)})
        if draft_lengths and hasattr(output, "num_spec_tokens_to_schedule"):
            output.num_spec_tokens_to_schedule = length = next(lengths)
            asked.update(dict.fromkeys(output.num_scheduled_tokens, length))
        return output

    engine.scheduler.schedule = watched
    if mode == "preempting" and draft_lengths:
        preempt_now_and_then(engine.scheduler.planner)
    try:
        engine.execute_dummy_batch()  # as a health check or an idle data-parallel rank does
        result = greedy(llm) if work == "greedy" else getattr(sampled_requests, work)(llm)
    finally:
        engine.shutdown()
    return result | {"preemptions": len(preempted), "drafts": drafts, "turns": len(turns)}


def attempt(environment=(), **job):
    print(JOB_STARTS, flush=True)
    try:
        with patch.dict(os.environ, environment):
            return run(**job)
    except Exception:  # One job's failure must not hide the others' results.
        return {"failure": traceback.format_exc()}


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    Path(sys.argv[2]).write_text(json.dumps([attempt(**job) for job in json.loads(sys.argv[1])]))
