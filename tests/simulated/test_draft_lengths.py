"""A model with state layers gets drafts of one length, whatever would be quickest."""

import random
from dataclasses import replace

import pytest

from ascend_serving.engine.compat import drafts
from ascend_serving.simulation.stand_ins import AskedSpeculation
from tests.support.features import Features, equipped
from tests.support.harness import SLO, Watched, ours, trace

pytestmark = [
    pytest.mark.each_vllm,
    pytest.mark.skipif(not drafts.TABLE.exists, reason="this vLLM has one length"),
]


class Cuts(Watched):
    """Notes each request that gets a step shorter than the tokens that it has just had accepted."""

    def __init__(self, *args):
        super().__init__(*args)
        self.cut, self.widths, self._accepted = set(), set(), {}
        update = self.scheduler.update_from_output

        def update_from_output(step, output):
            for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
                if self._accepted.get(name):
                    self.widths.add(width := step.num_scheduled_tokens[name])
                    if width < self._accepted[name]:
                        self.cut.add(name)
                self._accepted[name] = len(tokens)
            return update(step, output)

        self.scheduler.update_from_output = update_from_output


def run(layers, overlap, table):
    draw = random.Random(0)
    rows = [(n / 40, draw.randint(20, 400), draw.randint(20, 90)) for n in range(60)]
    replica = equipped(ours(overlap, slo=SLO), Features(layers=layers, drafts=3))
    replica.config.speculative_config.num_speculative_tokens_per_batch_size = table
    asked = AskedSpeculation("ngram", 3, [0.6, 0.36, 0.2], None)
    simulation = Cuts(trace(*rows), replace(replica, speculation=asked))
    simulation.run()
    assert [record.output_tokens for record in simulation.records] == [row[2] for row in rows]
    return simulation


@pytest.mark.parametrize("overlap", ["--async-scheduling", "--no-async-scheduling"])
@pytest.mark.parametrize("table", [None, [(1, 4, 3), (5, 256, 1)], [(1, 256, 1)]])
def test_state_layers_never_get_a_step_shorter_than_the_tokens_just_accepted(overlap, table):
    simulation = run("mamba", overlap, table)
    assert (simulation.cut, simulation.widths) == (set(), {4})


def test_attention_alone_does_get_such_steps():
    assert run("full", "--async-scheduling", None).cut
