"""Drive real schedulers on a virtual clock, the way vLLM's engine cores do."""

import math
import random
import statistics
import time
from typing import Any
from unittest import mock

from vllm.v1.engine import FinishReason
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from ascend_serving.engine.compat import commands
from ascend_serving.engine.compat.ranks import sync_interval
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.scheduler.ranks.affinity import Affinity
from ascend_serving.scheduler.ranks.policy import RankPolicy
from ascend_serving.simulation.ranks import Balancer, Group, Rank
from ascend_serving.simulation.replica import Replica, ranks_in_lockstep
from ascend_serving.simulation.runner import Runner, Step
from ascend_serving.simulation.stand_ins import DECODE_NODE
from ascend_serving.traces.clients import Clients, OpenLoop
from ascend_serving.traces.run import Outcome, Run, hit_rate
from ascend_serving.traces.trace import Trace

_KV_SAMPLE_EVERY = 0.1
_IDLE_STEP = 0.001  # what the engine core sleeps after a step with nothing in it
_STUCK_STEPS = 1000  # of these in a row


class Simulation:
    """With `static`, a batch is formed only when the one before has wholly finished."""

    def __init__(
        self, load: Clients | Trace, replica: Replica, seed: int = 0, static: bool = False
    ) -> None:
        self.now, self.profile = 0.0, replica.profile
        self.clients = OpenLoop(load) if isinstance(load, Trace) else load
        self._runner = Runner(self.clients, replica, seed)
        self.records, self.requests = self.clients.records, self._runner.requests
        self._replica, self._static, self._noise = replica, static, random.Random(seed)
        self._overlaps = bool(replica.config.scheduler_config.async_scheduling)
        self._interval = commands.prefill_interval(replica.config)
        self._kv_usage: list[tuple[float, float]] = []
        self._preemptions = 0
        count, size = self.profile.data_parallel_size, ranks_in_lockstep(self.profile)
        with self.clock():
            self.schedulers = [replica.new_scheduler() for _ in range(count)]
        ranks = [Rank(scheduler) for scheduler in self.schedulers]
        self.groups = [Group(ranks[first : first + size]) for first in range(0, count, size)]
        trace = self.clients.trace
        follows_history = count > 1 and trace.prefixes and replica.routes_by_history
        self._balancer = Balancer(ranks, Affinity(trace.prefix_block) if follows_history else None)

    def clock(self) -> Any:
        return mock.patch.multiple(time, monotonic=lambda: self.now, time=lambda: self.now)

    def run(self) -> Run:
        with self.clock():
            while self.advance():
                pass
            ours = [s.cache.figures() for s in self.schedulers if hasattr(s, "planner")]
        switches = self._replica.switches | ({"scheduler": "static"} if self._static else {})
        run = self.clients.result(
            max(self.now, _IDLE_STEP),
            label=switches["scheduler"],
            source=f"simulated: {self.profile.name} ({self.profile.source})",
            switches=switches,
            kv_usage=self._kv_usage,
            preemptions=self._preemptions,
        )
        if switches["prefix_caching"]:
            run.cache["hit_rate"] = hit_rate(run.records)
        if any(ours):
            run.cache["retained_tokens"] = sum(each["retained_tokens"] for each in ours)
            run.cache["evicted_tokens"] = sum(sum(e["evicted_tokens"].values()) for e in ours)
        return run

    def advance(self) -> bool:
        """Under `clock()`, until one engine's loop has made a turn. False once all has ended."""
        while True:
            when, place = min((self._next_event(group), i) for i, group in enumerate(self.groups))
            if (due := self.clients.due) <= when:
                if due == math.inf:
                    return False
                self._send()
                continue
            self.now, group = max(self.now, when), self.groups[place]
            if group.is_waiting:
                self._finish_oldest(group)
            else:
                self._start_turn(group)
            if not group.is_waiting:
                self._end_turn(group)
                return True

    def _next_event(self, group: Group) -> float:
        if group.is_waiting:
            return group.in_flight[0][0]
        return self.now if group.in_flight or group.has_work else math.inf

    def _send(self) -> None:
        self.now, number = max(self.now, self.clients.due), self.clients.send()
        if self._runner.takes(self.records[number]):
            self._balancer.choose(self.now, self.records[number], self.clients.trace).inbox.append(
                number
            )
        else:
            self._end(number, Outcome.ERROR, "longer than --max-model-len")

    def _start_turn(self, group: Group) -> None:
        for rank in group.ranks:
            self._read_inbox(rank)
            if group.idle_steps >= _STUCK_STEPS and rank.scheduler.requests:
                self._give_up(rank.scheduler)
        group.idle_steps %= _STUCK_STEPS
        if has_work := group.has_work:
            self._launch(group)
        group.is_waiting = len(group.in_flight) > (self._overlaps and has_work)

    def _read_inbox(self, rank: Rank) -> None:
        room = len(rank.inbox)
        if self._static:
            seats = self._replica.config.scheduler_config.max_num_seqs
            room = 0 if rank.scheduler.requests else min(room, seats)
        for _ in range(room):
            rank.scheduler.add_request(self._request(rank.inbox.popleft()))

    def _request(self, number: int) -> Request:
        return self._runner.request(number)

    def _give_up(self, scheduler: Any) -> None:
        """vLLM's scheduler spins on a request that has outgrown the KV cache. Its client leaves."""
        held = [request for id_, request in scheduler.requests.items() if id_ in self.requests]
        if held and all(r.status != RequestStatus.WAITING_FOR_REMOTE_KVS for r in held):
            scheduler.finish_requests(held[0].request_id, RequestStatus.FINISHED_ABORTED)
            self._end(int(held[0].request_id), Outcome.ERROR, "the scheduler hung on it")

    def _launch(self, group: Group) -> None:
        throttle = [group.steps % self._interval != 0] if self._interval > 1 else []
        steps = {
            rank: self._execute(rank.scheduler.schedule(*throttle))
            for rank in group.ranks
            if rank.scheduler.has_requests()
        }
        works = self._whole([steps[r].work if r in steps else Work() for r in group.ranks])
        is_idle, start = not any(work.tokens for work in works), max(self.now, group.free_at)
        runs = len(works) > 1 or not is_idle
        group.free_at = start + (self._step_seconds(works) if runs else _IDLE_STEP)
        group.steps, group.idle_steps = group.steps + runs, (group.idle_steps + 1) * is_idle
        group.in_flight.append((group.free_at, steps))
        for rank, step in steps.items():
            self._preemptions += len(step.output.preempted_req_ids or ())
            for record in step.prefilling:
                record.chunks.append((start, group.free_at))
            if self._replica.kv_role == DECODE_NODE or self._replica.host_tokens:
                self._load_remote_kv(rank.scheduler.connector, step, start, group.free_at)

    def _execute(self, output: Any) -> Step:
        return self._runner.execute(output)

    def _whole(self, scheduled: list[Work]) -> list[Work]:
        return scheduled

    def _step_seconds(self, works: list[Work]) -> float:
        return self.profile.draw(works[0], self._noise, works[1:])

    def _load_remote_kv(self, connector: Any, step: Step, start: float, end: float) -> None:
        """One connector plays the worker's part too: loads begin and are polled with each step."""
        connector.bind_connector_metadata(step.output.kv_connector_metadata)
        now, self.now = self.now, start
        connector.start_load_kv(None)
        self.now = end
        _, loaded = connector.get_finished(set())
        step.result.kv_connector_output = KVConnectorOutput(
            finished_recving=loaded,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        self.now = now

    def _finish_oldest(self, group: Group) -> None:
        end, steps = group.in_flight.popleft()
        self.now, group.is_waiting = max(self.now, end), False
        self._sample_kv()
        for rank, step in steps.items():
            self._finish(rank.scheduler, step)

    def _sample_kv(self) -> None:
        if not self._kv_usage or self.now - self._kv_usage[-1][0] >= _KV_SAMPLE_EVERY:
            usage = statistics.fmean([each.kv_cache_manager.usage for each in self.schedulers])
            self._kv_usage.append((self.now, usage))

    def _finish(self, scheduler: Any, step: Step) -> None:
        if drafts := self._runner.speculation.length:
            self._runner.write_stops(step.result)
        self._receive(scheduler.update_from_output(step.output, step.result))
        if drafts and not self._overlaps:
            scheduler.update_draft_token_ids(self._runner.drafts(step.output))

    def _receive(self, outputs: dict[int, Any]) -> None:
        for batch in outputs.values():
            for output in batch.outputs:
                record = self.records[number := int(output.request_id)]
                if output.prefill_stats and not record.token_times:
                    record.cached_tokens = output.prefill_stats.num_cached_tokens
                record.token_times += [self.now] * len(output.new_token_ids)
                record.output_tokens += len(output.new_token_ids)
                if output.finish_reason == FinishReason.ERROR:
                    self._end(number, Outcome.REJECTED, str(output.stop_reason))
                elif output.finish_reason is not None:
                    self._end(number, Outcome.COMPLETED)

    def _end(self, number: int, outcome: Outcome, error: str | None = None) -> None:
        self.requests.pop(str(number), None)
        self.records[number].outcome, self.records[number].error = outcome, error
        self.clients.ended(number, self.now)

    def _end_turn(self, group: Group) -> None:
        """Ranks in lock-step tell each other their state, and stop once all are idle."""
        if len(group.ranks) == 1 or not group.steps:
            return
        schedulers = self.schedulers
        planners = [getattr(scheduler, "planner", None) for scheduler in schedulers]
        policies = [planner for planner in planners if isinstance(planner, RankPolicy)]
        reports = [policy.report(self.now) for policy in policies]
        for policy in policies:
            policy.hear(reports)
        is_idle = not self.requests
        has_synced = commands.share_prefill_hold(schedulers, is_idle)
        if is_idle and (has_synced or group.steps % sync_interval(self._replica.config) == 0):
            group.steps = 0
