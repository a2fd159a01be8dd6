"""Give the runner our kernels."""

from typing import Any

from ascend_serving.engine.compat import cpu
from ascend_serving.engine.cpu.sampling import SCORED_AT_ONCE
from ascend_serving.engine.cpu.standalone import batch, logits


def install() -> None:
    # Its base class exists only in a vLLM that has this runner.
    from ascend_serving.engine.cpu.standalone.speculation import SpeculatingRunner

    cpu.STANDALONE_RUNNER.replace(SpeculatingRunner)
    cpu.GATHER_BLOCK_TABLE.replace(batch.gather_block_table)
    cpu.MAP_SLOTS.replace(batch.map_slots)
    cpu.POSITIONS.replace(batch.write_positions)
    cpu.MROPE_POSITIONS.replace(batch.write_mrope_positions)
    cpu.PREFILL_INPUTS.replace(batch.write_prefill_inputs)
    cpu.DECODE_INPUTS.replace(batch.write_decode_inputs)
    cpu.NEXT_PROMPT_TOKENS.replace(batch.next_prompt_tokens)
    cpu.RECORD_SAMPLES.replace(batch.record_samples)
    cpu.BIAS_LOGITS.replace(logits.bias_logits)
    cpu.TOP_K_TOP_P.replace(logits.keep_top)
    cpu.DRAW_TOKENS.replace(logits.draw_tokens)
    cpu.SCORED_AT_ONCE.replace(SCORED_AT_ONCE)
    cpu.RECEIVE_SAMPLES.wrap(_receive_samples)


def _receive_samples(original: Any, runner: Any) -> None:
    """An earlier pipeline stage reads its samples a few steps late. Here they have arrived."""
    for _ in range(runner.parallel_config.pipeline_parallel_size):
        original(runner)
