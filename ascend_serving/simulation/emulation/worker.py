"""A worker with no model, in the engine's own process. It uses none of vLLM's model runners."""

from dataclasses import dataclass
from typing import Any

from vllm.utils import length_from_prompt_token_ids_or_embeds
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from ascend_serving.engine.compat import emulation as compat
from ascend_serving.engine.log import logger
from ascend_serving.scheduler.cost.model import Work
from ascend_serving.simulation.emulation.connector import WorkerConnector
from ascend_serving.simulation.emulation.device import Device, sleep_until
from ascend_serving.simulation.emulation.filler import Answer, Filler
from ascend_serving.simulation.emulation.launch import emulated_profile
from ascend_serving.simulation.emulation.speculation import Speculation


class EmulatedExecutor(UniProcExecutor):
    """One worker stands for all the cards of a data-parallel rank."""

    def _init_executor(self) -> None:
        self.driver_worker = EmulatedWorker(self.vllm_config)


@dataclass
class Launched:
    step: Any
    sampling: set[str]  # The other requests are still in their prompts.
    connector_output: Any
    end: float


@dataclass
class PendingOutput(AsyncModelRunnerOutput):
    output: Any
    end: float

    def get_output(self) -> Any:
        sleep_until(self.end)
        return self.output

    def get_kv_connector_output(self) -> Any:
        return self.output.kv_connector_output


class EmulatedWorker(compat.KVCacheAnswers, WorkerBase):
    def __init__(self, vllm_config: Any) -> None:
        super().__init__(vllm_config, 0, 0, "", is_driver_worker=True)
        self._profile = emulated_profile()
        # vLLM leaves the size above 1 only where the ranks share experts.
        parallel = self.parallel_config
        ranks = compat.join_ranks(parallel) if parallel.data_parallel_size > 1 else None
        self._device = Device(self._profile, ranks)
        self._filler = Filler(self.model_config, vllm_config.reasoning_config)
        self._speculation = Speculation(self.speculative_config)
        self._connector: WorkerConnector | None = None
        self._answers: dict[str, Answer] = {}
        self._drafts: dict[str, list[int]] = {}
        logger.warning(
            "This server is emulated. No weights are loaded, its answers are filler, and each "
            "step takes the time of the profile %r (%s).",
            self._profile.name,
            self._profile.source,
        )
        if rates := self._speculation.rates:
            shares = ", ".join(f"{rate:.0%}" for rate in rates)
            logger.info("Emulated drafts are accepted at these rates, by position: %s.", shares)

    def execute_model(self, scheduler_output: Any) -> Any:
        step = scheduler_output
        self._note_requests(step)
        connector_output = self._connector and self._connector.run(step)
        if not step.total_num_scheduled_tokens:
            return compat.runner_output([], kv_connector_output=connector_output)
        work, sampling = self._measure(step)
        if self._speculation.runs_a_model:
            work = work._replace(drafts=self._draft_length(step))
        _, end = self._device.launch(work)
        self._launched = Launched(step, sampling, connector_output, end)
        return None

    def sample_tokens(self, grammar_output: Any) -> Any:
        launched, step = self._launched, self._launched.step
        masks = dict(compat.first_masks(step, grammar_output)) if grammar_output else {}
        answers = {req_id: self._answers[req_id] for req_id in step.num_scheduled_tokens}
        sampled: dict[str, list[int]] = {req_id: [] for req_id in answers}
        prompt_logprobs, self._drafts = {}, {}
        for req_id in launched.sampling:
            answer = answers[req_id]
            if answer.params.prompt_logprobs is not None and not answer.written:
                prompt_logprobs[req_id] = self._filler.prompt_logprobs(answer)
            if req_id in masks:  # Only the next token's mask is read, so nothing is drafted.
                sampled[req_id] = self._filler.write_within(answer, masks[req_id])
                self._drafts[req_id] = []
            else:
                drafts = len(step.scheduled_spec_decode_tokens.get(req_id, ()))
                sampled[req_id] = self._filler.write(answer, 1 + self._speculation.accepted(drafts))
                self._drafts[req_id] = self._filler.ahead(answer, self._draft_length(step))
        output = compat.runner_output(
            list(answers),
            sampled_token_ids=list(sampled.values()),
            logprobs=self._filler.logprobs(list(answers.values()), list(sampled.values())),
            prompt_logprobs_dict=prompt_logprobs,
            kv_connector_output=launched.connector_output,
        )
        pending = PendingOutput(output, launched.end)
        return pending if self.scheduler_config.async_scheduling else pending.get_output()

    def take_draft_token_ids(self) -> Any:
        return DraftTokenIds(list(self._drafts), [list(d) for d in self._drafts.values()])

    def execute_dummy_batch(self) -> None:
        """An idle rank joins the others' step. Like them, it may then launch one more."""
        start, _ = self._device.launch(Work())
        sleep_until(start)

    def _note_requests(self, step: Any) -> None:
        for req_id in step.finished_req_ids:
            self._answers.pop(req_id, None)
        for new in step.scheduled_new_reqs:
            length = length_from_prompt_token_ids_or_embeds(new.prompt_token_ids, new.prompt_embeds)
            # Some versions send a preempted request anew, with what it had written.
            written = len(new.prefill_token_ids) - length if new.prefill_token_ids else 0
            prompt = new.prompt_token_ids or [0] * length
            known = self._answers.get(new.req_id)
            script = known.script if known and written else None
            self._answers[new.req_id] = Answer(prompt, length, new.sampling_params, written, script)

    def _measure(self, step: Any) -> tuple[Work, set[str]]:
        """The step's size, and the requests that it brings to their last known token."""
        cached = step.scheduled_cached_reqs
        progress = [
            *zip(cached.req_ids, cached.num_computed_tokens, cached.num_output_tokens, strict=True),
            *(
                (new.req_id, new.num_computed_tokens, self._answers[new.req_id].written)
                for new in step.scheduled_new_reqs
            ),
        ]
        work, sampling = Work(), set()
        for req_id, computed, written in progress:
            tokens = step.num_scheduled_tokens[req_id]
            if req_id in step.scheduled_spec_decode_tokens:
                context = work.context + computed + tokens
                work = work._replace(decodes=work.decodes + tokens, context=context)
            else:
                work = work.with_chunk(computed, tokens)
            if computed + tokens >= self._answers[req_id].prompt_tokens + written:
                sampling.add(req_id)
        return work, sampling

    def _draft_length(self, step: Any) -> int:
        return compat.draft_length(step, self._speculation.length)

    # vLLM asks the rest as it starts and stops.

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def determine_available_memory(self) -> int:
        blocks = self._profile.kv_tokens // self.cache_config.block_size
        return blocks * self.attention_spec().page_size_bytes

    def initialize_from_config(self, kv_cache_configs: list[Any]) -> None:
        if self.vllm_config.kv_transfer_config:
            self._connector = WorkerConnector(self.vllm_config, kv_cache_configs[0], self.LAYER)

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(0.0, 0.0)

    def add_lora(self, lora_request: Any) -> bool:
        return True

    def shutdown(self) -> None:
        if self._connector:
            self._connector.shutdown()

    def _nothing_to_do(self, *args: Any, **kwargs: Any) -> None:
        """There is no device memory to move or clear, and no peer to greet."""

    get_kv_connector_handshake_metadata = update_max_model_len = _nothing_to_do
    reset_encoder_cache = synchronize_device = sleep = wake_up = _nothing_to_do
