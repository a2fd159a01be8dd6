"""The end of vLLM's own turn, on two threads that share a real process group."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
from torch.distributed import HashStore, PrefixStore
from vllm.config import ParallelConfig
from vllm.distributed.utils import init_gloo_process_group

from ascend_serving.engine.compat.ranks import END_OF_TURN, sync_interval
from ascend_serving.engine.ranks import exchange
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.scheduler.ranks.policy import RankPolicy, Report
from ascend_serving.scheduler.ranks.timeline import Timing
from ascend_serving.scheduler.step.charges import merged
from ascend_serving.scheduler.step.choice import Offer, Quote
from ascend_serving.scheduler.step.offers import STEP_SIZES

pytestmark = pytest.mark.each_vllm
TURNS = 70
OFFERS = (Offer(0.1, 0.2, 0.3, 0.4),) * (len(STEP_SIZES) + 1)
RISKS = max((tuple(merged([(-0.3, 0.1, 1.0)] * count, 1)) for count in range(200)), key=len)
LARGEST = Report(
    Timing(Work(*[1 << 40] * len(Work())), 0.2, 1), Quote(OFFERS, RISKS, 1 << 40), True, True
)


class Listener(RankPolicy):
    can_hold = True

    def __init__(self, report):
        self.own, self.heard = report, []

    def needs_others(self):
        return self.own.needs_others

    def report(self, now):
        return self.own

    def hear(self, reports):
        self.heard.append(reports)


@pytest.fixture
def engines(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    exchange.install()
    store = HashStore()

    def engine(rank):
        group = init_gloo_process_group(PrefixStore("dp", store), rank, 2, timedelta(seconds=60))
        config = SimpleNamespace(parallel_config=ParallelConfig())
        return SimpleNamespace(
            scheduler=SimpleNamespace(
                planner=Listener([Report(), LARGEST][rank]), collect_dp_state=lambda: None
            ),
            vllm_config=config,
            dp_group=group,
            dp_store=store,
            dp_sync_interval=sync_interval(config),
            step_counter=0,
            pending_pause=False,
            enable_fault_tolerance=False,
        )

    with ThreadPoolExecutor() as pool:
        return list(pool.map(engine, (0, 1)))


def take_turns(engines, turns=TURNS, before=lambda engine: None):
    def loop(engine):
        return [
            before(engine) or END_OF_TURN.get()(engine, engine is engines[1]) for _ in range(turns)
        ]

    with ThreadPoolExecutor() as pool:
        assert all(map(all, pool.map(loop, engines)))


def test_each_rank_hears_every_report_from_the_same_turn_on(engines):
    take_turns(engines)
    turns = TURNS - sync_interval(engines[0].vllm_config) + 1
    assert all(each.scheduler.planner.heard == [[Report(), LARGEST]] * turns for each in engines)


def test_ranks_gather_only_while_one_needs_it(engines):
    first, second = (engine.scheduler.planner for engine in engines)
    interval = sync_interval(engines[0].vllm_config)
    for report, gathers in [(Report(), 0), (LARGEST, interval + 1), (Report(), 1)] * 2:
        second.own, first.heard, second.heard = report, [], []
        take_turns(engines, 2 * interval)
        assert first.heard == second.heard == [[Report(), report]] * gathers


def test_ranks_start_and_stop_together_whenever_their_needs_change(engines):
    for rank, engine in enumerate(engines):
        engine.random = random.Random(rank)

    def change(engine):
        planner = engine.scheduler.planner
        if engine.random.random() < (0.3 if planner.own.needs_others else 0.05):
            planner.own = Report(needs_others=not planner.own.needs_others)

    take_turns(engines, 600, change)
    first, second = (engine.scheduler.planner.heard for engine in engines)
    assert first == second and first.count([Report()] * 2) > 10 and len(first) < 300
    assert engines[0].dp_store.num_keys() < 10


def test_a_rank_that_can_never_hold_asks_the_store_nothing(engines):
    for engine in engines:
        engine.scheduler.planner.can_hold, engine.dp_store = False, None
    take_turns(engines)
    assert all(engine.scheduler.planner.heard == [] for engine in engines)


def test_a_rank_with_another_scheduler_is_not_waited_for(engines):
    del engines[1].scheduler.planner
    take_turns(engines)
    assert engines[0].scheduler.planner.heard == []


def test_ranks_that_may_be_rescaled_exchange_nothing(engines):
    for engine in engines:
        engine.vllm_config.parallel_config.enable_elastic_ep = True
    take_turns(engines)
    assert all(engine.scheduler.planner.heard == [] for engine in engines)


def test_a_rank_that_has_gone_is_an_error_in_the_next_turn(engines):
    take_turns(engines)
    del engines[1].dp_group
    with pytest.raises(RuntimeError, match=r"closed|reset"):
        END_OF_TURN.get()(engines[0], True)
