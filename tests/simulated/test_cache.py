"""What the prefix cache keeps, against vLLM's real scheduler and block pool."""

from dataclasses import replace

import pytest

from ascend_serving.config.errors import LaunchError
from ascend_serving.config.launch.cache import Pinned
from ascend_serving.engine.launch.resolved import launch_of
from ascend_serving.engine.scheduling.status import describe
from ascend_serving.traces.run import hit_rate
from tests.support.harness import MODES, Watched, answer, ours, stock, trace, watch

pytestmark = pytest.mark.each_vllm

CACHING = "--enable-prefix-caching --max-model-len 9000"
KV = 16_384


def amid_traffic(pause, **labels):
    """A prompt, enough other traffic to flush the cache, and the same prompt again."""
    rows = [(0, 2100, 1), *((1 + i / 2, 2100, 1) for i in range(12)), (pause, 2100, 1)]
    prefixes = [[1, 2, 3, 4], *[[]] * 12, [1, 2, 3, 4]]
    labels = {name: [ends, *[rest] * 12, ends] for name, (ends, rest) in labels.items()}
    return trace(*rows, prefixes=prefixes, **labels)


@pytest.mark.parametrize("eviction", ["reuse", "lru", "weighted", "partition"])
@pytest.mark.parametrize(("session", "cached"), [("s", 2048), (None, 0)])
def test_a_session_outlives_other_traffic(eviction, session, cached):
    replica = ours(CACHING, KV, cache={"eviction": eviction})
    run = watch(amid_traffic(600, session=(session, None)), replica)
    assert run.records[-1].cached_tokens == cached
    assert run.result.cache["retained_tokens"] == cached


def test_past_its_ttl_a_session_goes_first():
    rows = [(0, 6200, 1), (1, 6200, 1), (20, 6200, 1), (22, 6200, 1)]
    workload = trace(
        *rows, prefixes=[[1] * 12, [2] * 12, [], [1] * 12], session=[None, "s", None, None]
    )
    for ttl, survives in ((5, True), (500, False)):
        run = watch(workload, ours(CACHING, KV, cache={"session_ttl_s": ttl}))
        assert (run.records[-1].cached_tokens == 6144) == survives


def test_retention_never_blocks_a_live_request():
    rows = [(0, 8000, 1), (0, 8000, 1), (3, 8000, 30), (3, 8000, 30)]
    kept, plain = (
        watch(trace(*rows, session=names), ours(CACHING, KV))
        for names in (["a", "b", None, None], [None] * 4)
    )
    assert kept.steps == plain.steps


def test_weight_keeps_a_tenants_prefix_longer():
    for weight, cached in ((50, 2048), (1, 0)):
        replica = ours(
            CACHING, KV, cache={"eviction": "weighted"}, tenants={"a": {"weight": weight}}
        )
        assert (
            watch(amid_traffic(8, tenant=("a", "b")), replica).records[-1].cached_tokens == cached
        )


def test_a_partition_is_guaranteed_against_a_flood():
    replica = ours(CACHING, KV, cache={"eviction": "partition"}, tenants={"a": {"kv_share": 0.2}})
    run = watch(amid_traffic(8, tenant=("a", "b"), session=(None, "greedy")), replica)
    assert run.records[-1].cached_tokens == 2048
    tenants = describe(run.scheduler)["tenants"]
    assert tenants["a"]["evicted_tokens"] == 0 < tenants["*"]["evicted_tokens"]


def test_partitions_share_nothing_whatever_salt_a_client_sends():
    def forge(request):
        if request.request_id == "2":
            request.cache_salt = '["a", null]'

    workload = trace(*[(i, 600, 1) for i in range(4)], prefixes=[[1]] * 4, tenant=list("abca"))
    run = watch(workload, ours(CACHING, KV, cache={"eviction": "partition"}), on_request=forge)
    assert [record.cached_tokens for record in run.records] == [0, 0, 0, 512]


@pytest.mark.parametrize(
    "keys", [*MODES.values(), {"order": "shortest", "chunk_size": 512}], ids=str
)
def test_a_shared_prefix_is_computed_once(keys):
    rows = [(0, 8100 + 20 * (32 - i), 3) for i in range(32)]
    run = watch(trace(*rows, prefixes=[[1] * 15] * 32), ours(CACHING, **keys))
    computed = sum(n for step in run.steps for n in step.tokens.values() if n > 1)
    assert computed == sum(prompt for _, prompt, _ in rows) - 31 * 15 * 512


def test_a_queued_requests_prefix_is_evicted_last():
    rows = [(0, 4200, 1), (1, 4200, 1), (2, 4200, 1), (3, 8000, 1), (3, 4200, 1)]
    workload = trace(*rows, prefixes=[[1] * 8, [], [], [], [1] * 8])
    flags = CACHING + " --max-num-seqs 1"
    assert watch(workload, ours(flags, KV)).records[-1].cached_tokens == 4096
    assert watch(workload, stock(flags, KV)).records[-1].cached_tokens < 4096


def test_fair_shares_count_only_what_is_not_cached():
    rows = [(0, 2100, 1)] + [(1, 2100, 1)] * 40
    workload = trace(*rows, prefixes=[[1] * 4] + [[1] * 4, []] * 20, tenant=["a"] + ["a", "b"] * 20)
    run = watch(workload, ours(CACHING, policy="wfq", chunk_size=512))
    assert run.records[-2].token_times[0] < run.records[6].token_times[0]


def test_prefixes_that_came_back_are_learned_and_kept():
    rows = [(i / 2, 1100, 1) for i in range(700)]
    prefixes = [[i // 4 % 10] * 2 if i % 4 == 0 else [] for i in range(700)]
    lru, learned = (
        hit_rate(watch(trace(*rows, prefixes=prefixes), make(CACHING, KV)).records[400:])
        for make in (stock, ours)
    )
    assert lru == 0 and learned > 0.15


class Pinning(Watched):
    """The engine's own request for a pin has no record in the trace."""

    def __init__(self, workload, tokens, monkeypatch, tenant=None, **keys):
        replica = ours(CACHING + " --no-async-scheduling", KV, **keys)
        launch, pin = launch_of(replica.config), Pinned(tuple(tokens), tenant)
        pinned = replace(launch, cache=replace(launch.cache, pins=(pin,)))
        monkeypatch.setattr(replica.config.scheduler_config, "ascend_serving", pinned)
        super().__init__(workload, replica)
        self.compute_pins()

    def compute_pins(self):
        with self.clock():
            while self.scheduler.has_requests():
                output = self.scheduler.schedule()
                self.scheduler.update_from_output(output, answer(self.scheduler, output))


def test_a_pin_is_computed_first_never_evicted_and_back_after_a_reset(monkeypatch):
    workload = amid_traffic(8)
    run = Pinning(workload, workload.prompt_tokens(0, 0)[:2060], monkeypatch)
    status = describe(run.scheduler)
    assert status["pinned_tokens"] == 2048
    assert status["tenants"]["*"]["met"] == status["tenants"]["*"]["prompt_tokens"] == 0
    assert run.scheduler.reset_prefix_cache() and not run.scheduler.pins.ready
    run.compute_pins()
    run.run()
    assert run.records[0].cached_tokens == run.records[-1].cached_tokens == 2048


@pytest.mark.parametrize("length", [1030, 2100], ids=["within a block of the pin", "longer"])
@pytest.mark.parametrize(
    ("sharing", "owner", "hits"),
    [
        ("tenant", None, "pin pin all"),
        ("tenant", "a", "pin none all"),
        ("all", None, "pin all all"),
    ],
)
def test_a_pin_serves_every_tenant_and_what_follows_it_only_its_own(
    monkeypatch, length, sharing, owner, hits
):
    rows = [(i, length, 1) for i in range(3)]
    workload = trace(*rows, prefixes=[[1, 2, 3, 4][: length // 512]] * 3, tenant=list("aba"))
    pin = workload.prompt_tokens(0, 0)[:1024]
    run = Pinning(workload, pin, monkeypatch, owner, cache={"sharing": sharing})
    run.run()
    tokens = {"none": 0, "pin": 1024, "all": length // 512 * 512}
    assert [record.cached_tokens for record in run.records] == [tokens[h] for h in hits.split()]


def test_pins_over_their_share_are_refused(monkeypatch):
    with pytest.raises(LaunchError, match="max_pinned_share"):
        Pinning(amid_traffic(8), range(5000), monkeypatch)
