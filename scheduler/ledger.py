"""Running totals for each tenant label."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from .job import Job


@dataclass(slots=True)
class Account:
    device_seconds: float = 0  # as predicted, without the steps' fixed cost
    prompt_tokens: int = 0
    cached_tokens: int = 0
    met: int = 0
    missed: int = 0  # a shed request is a miss; one that its client gave up on is neither
    deferred: int = 0
    preempted: int = 0


class Ledger:
    label: Callable[[str], str]

    def __init__(self) -> None:
        self.accounts: defaultdict[str, Account] = defaultdict(Account)
        self.key_holders: Collection[str] = ()  # each has an account, whether listed or not

    def of(self, tenant: str) -> Account:
        return self.accounts[tenant if tenant in self.key_holders else self.label(tenant)]

    def first_admitted(self, job: Job, cached_tokens: int) -> None:
        account = self._of(job)
        account.prompt_tokens += job.prefill
        account.cached_tokens += cached_tokens

    def completed(self, job: Job, output_tokens: int, now: float) -> None:
        first = now if job.first_token_at is None else job.first_token_at
        on_pace = now - first <= job.target.tpot * max(1, output_tokens - 1)
        met = first - job.arrival <= job.target.ttft and on_pace
        self.judged(job, met)

    def judged(self, job: Job, met: bool) -> None:
        if not job.background:  # it has no target to meet
            account = self._of(job)
            account.met += met
            account.missed += not met

    def _of(self, job: Job) -> Account:
        return Account() if job.warm_up else self.of(job.tenant)
