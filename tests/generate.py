"""Generate greedily in each scheduler mode on the real engine, and print the tokens as JSON.

A program, so that an engine's patches to torch stay out of the test process.
"""

import json
import os
import sys

from tests.prompts import NEW_TOKENS, PROMPTS

CHUNKED = {"chunked_prefill_enabled": True, "chunk_size": 48, "constraints": "engine"}
MODES = {
    "whole": {},
    "chunked": CHUNKED,
    "slo": CHUNKED | {"slo": {"ttft_ms": 300, "tpot_ms": 150}},
    "preempting": CHUNKED | {"admission": {"new_token_ratio": 0}},
}


def generate(model, mode, **options):
    from vllm import SamplingParams

    from ascend_serving import LLM

    if mode == "preempting":
        options["num_gpu_blocks_override"] = 9
    llm = LLM(
        model,
        skip_tokenizer_init=True,
        max_model_len=256,
        max_num_seqs=8,
        kv_cache_memory_bytes=1 << 27,
        additional_config={"ascend_scheduler_config": {"enabled": True} | MODES[mode]},
        **options,
    )
    engine = llm.llm_engine.engine_core.engine_core
    schedule, preempted = engine.scheduler.schedule, []

    def watched():
        output = schedule()
        preempted.extend(output.preempted_req_ids)
        return output

    engine.scheduler.schedule = watched
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    outputs = llm.generate([{"prompt_token_ids": p} for p in PROMPTS], params, use_tqdm=False)
    result = {
        "tokens": [list(output.outputs[0].token_ids) for output in outputs],
        "preemptions": len(preempted),
        "overlapped": engine.batch_queue is not None,
    }
    engine.shutdown()
    return result


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    jobs = json.loads(sys.argv[1])
    print(json.dumps([generate(model, mode, **options) for model, mode, options in jobs]))
