"""Our scheduler beside vLLM's other features, each against the real scheduler."""

import copy
from collections import deque
from dataclasses import replace

import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput
from vllm.v1.request import Request
from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata

from ascend_serving.engine.protocol import refusal_in
from ascend_serving.profiles.profile import read_profile
from ascend_serving.scheduler.admission.overload import Refusal
from ascend_serving.simulation.loop import Simulation
from ascend_serving.simulation.replica import Replica
from tests.support.features import Features, equipped, give_encoder
from tests.support.harness import SLO, Watched, answer, ours, stock, trace
from tests.support.launch_lines import CHUNKING, S

pytestmark = pytest.mark.each_vllm

KEYS = CHUNKING | {"constraints": "engine", "chunk_size": 256, "policy": "priority", "slo": SLO}


def scheduler_for(model, blocks=400, keys=KEYS, **options):
    options = {"skip_tokenizer_init": True, "max_model_len": 2048, "max_num_seqs": 3} | options
    args = EngineArgs(
        enable_prefix_caching=False,
        model=model,
        block_size=32,
        additional_config={S: keys},
        **options,
    )
    config = args.create_engine_config()
    config.cache_config.num_gpu_blocks = blocks
    return Replica(config, read_profile("8b-910b")).new_scheduler()


def drive(scheduler, requests, depth=1, tokens=lambda output, i: [1], after=lambda output: None):
    """Each request arrives three steps after the one before. Returns every step."""
    pool = scheduler.kv_cache_manager.block_pool
    free, due, in_flight, steps = pool.get_num_free_blocks(), deque(requests), deque(), []
    while due or in_flight or scheduler.has_requests():
        assert len(steps) < 5000, "the scheduler is stuck"
        if due and len(steps) % 3 == 0:
            scheduler.add_request(due.popleft())
        if due or scheduler.has_requests():
            steps.append(output := scheduler.schedule())
            in_flight.append((output, answer(scheduler, output, lambda i, o=output: tokens(o, i))))
            assert output.total_num_scheduled_tokens <= 256
            if len(in_flight) < depth:
                continue
        output, result = in_flight.popleft()
        scheduler.update_from_output(output, result)
        after(output)
    assert [request.num_output_tokens for request in requests] == [40] * len(requests)
    assert pool.get_num_free_blocks() == free and not scheduler.planner.decoding
    return steps


def workload(**more):
    """Each is more urgent than the last, so that the later ones displace."""
    params = SamplingParams(max_tokens=40)
    return [
        Request(str(i), [i] * (300 + 90 * i), params, None, priority=-i, **more) for i in range(6)
    ]


def test_pipeline_parallelism(qwen):
    steps = drive(scheduler_for(qwen, pipeline_parallel_size=2), workload(), depth=2)
    assert any(step.preempted_req_ids for step in steps)


@pytest.mark.parametrize(
    "parallel", [{"tensor_parallel_size": 2}, {"data_parallel_size": 2}], ids=str
)
def test_tensor_and_data_parallelism(qwen, parallel):
    assert any(s.preempted_req_ids for s in drive(scheduler_for(qwen, **parallel), workload()))


def test_speculative_decoding(qwen):
    speculative = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    scheduler = scheduler_for(qwen, speculative_config=speculative)

    def accept_one(output, request_id):
        return [1] * (1 + bool(output.scheduled_spec_decode_tokens.get(request_id)))

    def draft(output):
        ids = [i for i in output.num_scheduled_tokens if i in scheduler.requests]
        scheduler.update_draft_token_ids(DraftTokenIds(ids, [[1, 1, 1] for _ in ids]))
        for job in scheduler.planner.decoding:
            assert job.generated == scheduler.requests[job.id].num_output_tokens

    steps = drive(scheduler, workload(), tokens=accept_one, after=draft)
    assert any(4 in step.num_scheduled_tokens.values() for step in steps)
    assert any(step.preempted_req_ids for step in steps)


def test_multimodal_input(qwen):
    requests = workload()
    for request in requests:
        item, place = MultiModalKwargsItem.dummy(), PlaceholderRange(offset=10, length=280)
        request.mm_features = [
            MultiModalFeatureSpec(
                data=item, modality="image", identifier=request.request_id, mm_position=place
            )
        ]
    scheduler = scheduler_for(qwen)
    give_encoder(scheduler, 300)
    steps = drive(scheduler, requests)
    assert {i for step in steps for i in step.scheduled_encoder_inputs} == set("012345")


def test_a_shed_pooling_request_carries_its_refusal(qwen):
    scheduler = scheduler_for(qwen, keys=KEYS | {"overload": {"max_queued_requests": 1}})
    for name in "ab":
        scheduler.add_request(Request(name, [1] * 9, None, PoolingParams(task="embed")))
    output = scheduler.schedule()
    result = replace(answer(scheduler, output, lambda _: []), pooler_output=[torch.ones(4)])
    refusals = [
        refusal_in(each) for each in scheduler.update_from_output(output, result)[0].outputs
    ]
    assert refusals == [None, Refusal.QUEUE_FULL]


class Swapping(Watched):
    """vLLM's real offloading connector, with a worker whose copies end within the step."""

    def _execute(self, output):
        step, meta = super()._execute(output), output.kv_connector_metadata
        stored = {meta.store_event: 1} if meta.store_gpu_blocks else {}
        step.result.kv_connector_output = KVConnectorOutput(
            finished_recving=set(meta.load_event_to_reqs.get(meta.load_event, ())),
            kv_connector_worker_meta=SimpleCPUOffloadWorkerMetadata(stored),
        )
        return step


@pytest.mark.parametrize("overlap", ["--async-scheduling", "--no-async-scheduling"])
def test_a_swapped_request_is_loaded_and_not_computed_again(overlap):
    plain = ours(f"{overlap} --enable-prefix-caching --max-model-len 4096", 4300, policy="priority")
    swapping = Replica(copy.copy(plain.config), plain.profile)
    swapping.config.kv_transfer_config = KVTransferConfig(
        kv_connector="SimpleCPUOffloadConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": 1 << 20},
    )
    rows = trace((0, 3000, 100), (1, 3900, 20), priority=[0, -1])
    computed = []
    for run in (Watched(rows, plain), Swapping(rows, swapping)):
        assert [record.output_tokens for record in run.run().records] == [100, 20]
        assert sum(len(step.preempted) for step in run.steps) == 1
        run.assert_nothing_held()
        computed.append(sum(step.tokens.get(0, 0) for step in run.steps))
    assert computed[1] < 3300 and computed[0] > 5500


@pytest.mark.parametrize("replica", [stock, ours])
def test_a_repeated_prompt_hits_beside_a_sliding_window(replica):
    workload = replace(trace((0, 1100, 2), (5, 1100, 2)), prefixes=[[1, 2], [1, 2]])
    engine = equipped(replica("--enable-prefix-caching"), Features(layers="window"))
    assert Simulation(workload, engine).run().records[1].cached_tokens == 1024
