"""What the CPU platform refuses at launch, before any weights load."""

import pytest
from vllm.engine.arg_utils import EngineArgs

from ascend_serving.config.errors import LaunchError
from ascend_serving.engine.compat import cpu
from ascend_serving.engine.plugin import cpu_platform
from tests.support.launch_lines import ON, S

pytestmark = [
    pytest.mark.each_vllm,
    pytest.mark.skipif(cpu_platform() is None, reason="another platform serves here"),
]
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


def configured(model, **options):
    line = {"skip_tokenizer_init": True, "max_model_len": 512, "additional_config": {S: ON}}
    return EngineArgs(model, **line, **options).create_engine_config()


def test_it_speculates_with_ngrams_alone(qwen):
    assert configured(qwen, speculative_config=dict(NGRAM)).speculative_config.method == "ngram"
    with pytest.raises(LaunchError, match='only with "method": "ngram"'):
        configured(qwen, speculative_config=NGRAM | {"method": "draft_model", "model": qwen})


@pytest.mark.skipif(cpu.has_v1_runner(), reason="only the standalone runner lacks it")
def test_speculation_with_pipeline_parallelism_is_refused_by_name(qwen):
    with pytest.raises(LaunchError, match="speculative decoding with pipeline parallelism"):
        configured(qwen, speculative_config=dict(NGRAM), pipeline_parallel_size=2)
