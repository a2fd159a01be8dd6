"""Data-parallel ranks that share experts, each with a real scheduler, on one virtual clock.

Every step waits for the slowest rank, and a rank with nothing to do runs a dummy batch.
"""

import copy
import random
import statistics
from collections import deque
from dataclasses import dataclass, replace

from ascend_serving.bench.replica import Replica
from ascend_serving.bench.run import Record, Run
from ascend_serving.bench.simulate import STUCK_STEPS, OnVirtualTime, Simulation
from ascend_serving.bench.trace import Trace
from ascend_serving.engine.compat.ranks import sync_interval
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.scheduler.ranks.policy import RankPolicy

_STATS_EVERY = 0.1  # seconds between the loads that vLLM's coordinator publishes


class Rank(Simulation):
    """One engine. It is told which requests are its own, and when its steps start and end."""

    def __init__(self, trace: Trace, replica: Replica, seed: int, records: list[Record]) -> None:
        super().__init__(trace, replica, seed)
        self.records = records
        self.work = Work()  # of the step that it launched last
        self._queued: list[int] = []  # sent to the engine, which reads them between steps

    @property
    def unfinished(self) -> int:
        return len(self.requests) + len(self._queued)

    def send(self, index: int) -> None:
        if self._takes(index):
            self._queued.append(index)

    def read_requests(self) -> None:
        for index in self._queued:
            self.scheduler.add_request(self._request(index, self.records[index]))
        self._queued.clear()

    def launch(self, start: float, turn: int, all_stuck: bool) -> bool:
        """False for a dummy batch. A step has no length yet, since that depends on all ranks."""
        self.work = Work()
        if all_stuck and self.requests:
            self._give_up()
        if not self.scheduler.has_requests():
            return False
        self.now = self._device_free = start
        self._executed_steps = turn  # ranks count dummy batches towards the prefill interval
        self._in_flight.append(self._execute(self._schedule()))
        return True

    def _step_seconds(self, work: Work) -> float:
        self.work = work
        return 0.0

    def end_step_at(self, end: float) -> None:
        step = self._in_flight.pop()
        self._in_flight.append(replace(step, end=end))
        if self.work.prefill:
            for request_id in step.output.num_scheduled_tokens:
                chunks = self.records[int(request_id)].chunks
                if chunks and chunks[-1] == (step.end, step.end):
                    chunks[-1] = step.end, end

    def finish(self, now: float) -> None:
        self.now = now
        self._finish(self._in_flight.popleft())

    def result(self, now: float) -> Run:
        self.now, self._next_arrival = now, len(self.records)
        return self.run()


@dataclass
class _Load:
    waiting: int = 0
    running: int = 0
    kv_usage: float = 0.0


class Balancer:
    """Chooses a request's rank as the API server of vLLM 0.35 does."""

    def __init__(self, ranks: list[Rank]) -> None:
        self._ranks = ranks
        self._loads = [_Load() for _ in ranks]
        self._published = 0.0
        self._first = 0  # ties go to each rank in turn

    def choose(self, now: float) -> Rank:
        if now - self._published >= _STATS_EVERY:
            self._published, self._loads = now, [self._load(rank) for rank in self._ranks]
        count = len(self._ranks)
        chosen = min(((self._first + i) % count for i in range(count)), key=self._score)
        self._first += 1
        self._loads[chosen].waiting += 1
        return self._ranks[chosen]

    def _score(self, index: int) -> float:
        load = self._loads[index]
        requests = max(self._ranks[index].unfinished, load.waiting + load.running)
        return requests + 6 * load.waiting * max(0.0, load.kv_usage - 0.5)

    @staticmethod
    def _load(rank: Rank) -> _Load:
        running, waiting = rank.scheduler.get_request_counts()
        return _Load(waiting, running, rank.scheduler.kv_cache_manager.usage)


class Lockstep(OnVirtualTime):
    """Used as a `Simulation` is. The replica and its profile's KV memory are those of one rank."""

    def __init__(self, trace: Trace, replica: Replica, ranks: int, seed: int = 0) -> None:
        self.profile = replica.profile
        self.records = [Record.of(trace, index) for index in range(len(trace))]
        config = self._config = copy.copy(replica.config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.data_parallel_size = ranks
        replica = replace(replica, config=config)
        self.ranks = [Rank(trace, replica, seed, self.records) for _ in range(ranks)]
        self.schedulers = [rank.scheduler for rank in self.ranks]
        self._balancer = Balancer(self.ranks)
        self._noise = random.Random(seed)
        self._in_flight: deque[tuple[float, list[Rank]]] = deque()
        self._device_free = 0.0
        self._next_arrival = self._idle_steps = 0
        self._turn = 0  # of this wave, which lasts until the ranks find that all are idle

    def run(self) -> Run:
        with self.clock():
            while self.advance():
                pass
        runs = [rank.result(self.now) for rank in self.ranks]
        first = runs[0]
        cache = {name: sum(run.cache[name] for run in runs) for name in first.cache}
        if "hit_rate" in cache:  # each rank has worked it out over all requests
            cache["hit_rate"] = first.cache["hit_rate"]
        return replace(
            first,
            switches=first.switches | {"data_parallel_size": len(runs)},
            kv_usage=_mean_usage(runs),
            preemptions=sum(run.preemptions or 0 for run in runs),
            cache=cache,
        )

    def advance(self) -> bool:
        """One turn of every engine's loop, under `clock()`. False once everything has ended."""
        self._route_arrivals(self.now)
        for rank in self.ranks:
            rank.read_requests()
        if not (self._turn or any(rank.scheduler.has_requests() for rank in self.ranks)):
            return self._between_waves()
        self._launch()
        if len(self._in_flight) > bool(self._config.scheduler_config.async_scheduling):
            self._finish()
        self._exchange()
        self._turn += 1
        if self._turn % sync_interval(self._config) == 0 and not any(
            rank.requests for rank in self.ranks
        ):
            self._turn = 0
        return True

    def _exchange(self) -> None:
        planners = [getattr(scheduler, "planner", None) for scheduler in self.schedulers]
        policies = [planner for planner in planners if isinstance(planner, RankPolicy)]
        reports = [policy.report(self.now) for policy in policies]
        for policy in policies:
            policy.hear(reports)

    def _between_waves(self) -> bool:
        if self._in_flight:
            self._finish()
        elif self._next_arrival < len(self.records):
            self.now = max(self.now, self.records[self._next_arrival].arrival)
        else:
            return False
        return True

    def _route_arrivals(self, until: float) -> None:
        while self._next_arrival < len(self.records):
            if (arrival := self.records[self._next_arrival].arrival) > until:
                break
            self._balancer.choose(arrival).send(self._next_arrival)
            self._next_arrival += 1

    def _launch(self) -> None:
        start, stuck = max(self.now, self._device_free), self._idle_steps >= STUCK_STEPS
        launched = [rank for rank in self.ranks if rank.launch(start, self._turn, stuck)]
        works = [rank.work for rank in self.ranks]
        self._idle_steps = 0 if stuck or any(w.tokens for w in works) else self._idle_steps + 1
        self._device_free = start + self.profile.draw(works[0], self._noise, works[1:])
        for rank in launched:
            rank.end_step_at(self._device_free)
        self._in_flight.append((self._device_free, launched))

    def _finish(self) -> None:
        end, launched = self._in_flight.popleft()
        self._route_arrivals(end)
        self.now = max(self.now, end)
        for rank in launched:
            rank.finish(self.now)


def _mean_usage(runs: list[Run]) -> list[tuple[float, float]]:
    latest = [0.0] * len(runs)
    samples = [(when, i, used) for i, run in enumerate(runs) for when, used in run.kv_usage]
    means = {}
    for when, index, used in sorted(samples):
        latest[index] = used
        means[when] = statistics.fmean(latest)
    return list(means.items())


def simulation_of(
    trace: Trace, replica: Replica, ranks: int = 1, seed: int = 0
) -> Simulation | Lockstep:
    return Lockstep(trace, replica, ranks, seed) if ranks > 1 else Simulation(trace, replica, seed)
