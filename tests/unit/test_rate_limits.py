"""A tenant's tokens_per_minute, on a clock that the tests move."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ascend_serving.engine.protocol import Terms
from ascend_serving.scheduler import settings
from ascend_serving.server.call import Call, Choice, Prompt
from ascend_serving.server.failures import Failure
from ascend_serving.server.limits.token_buckets import TokenBuckets

CONTEXT, LIMIT = 10_000, 600
POLICY = settings.Settings(512, tenants={"*": settings.Tenant(tokens_per_minute=LIMIT)})
ENGINE = SimpleNamespace(
    model_config=SimpleNamespace(max_model_len=CONTEXT),
    vllm_config=SimpleNamespace(
        scheduler_config=SimpleNamespace(ascend_serving=SimpleNamespace(policy=POLICY))
    ),
)


class Tenant:
    def __init__(self, database=":memory:"):
        self.now = 1000.0
        self.buckets = TokenBuckets(database, lambda: self.now)

    def admit(self, prompt, max_tokens, name="a", n=1, background=False):
        call = Call(ENGINE, self.buckets, lambda _: None)
        call.prompts = [Prompt("id", Terms(name, background=background), 0, prompt, max_tokens, n)]
        call.admit()
        return call

    def serve(self, prompt, max_tokens, lengths, **options):
        call = self.admit(prompt, max_tokens, n=len(lengths), **options)
        with call.held():
            write(call, lengths)
        return call.meter.headers()

    def wait_for(self, *request, **options):
        with pytest.raises(Failure) as refusal:
            self.admit(*request, **options)
        return refusal.value.response("/v1/completions").headers

    @property
    def used(self):
        return self.buckets.used("all:a", LIMIT)


def write(call, lengths):
    (prompt,) = call.prompts
    prompt.computed, prompt.choices = prompt.tokens, dict(enumerate(map(Choice, lengths)))
    call.grew(prompt.tokens + sum(lengths))


def test_a_call_costs_its_usage_and_the_headers_say_what_is_left():
    assert Tenant().serve(100, 200, [5, 10]) == {
        "x-ratelimit-limit-tokens": "600",
        "x-ratelimit-remaining-tokens": "485",
        "x-ratelimit-reset-tokens": "11.5s",
    }


def test_calls_in_flight_hold_their_max_tokens():
    tenant = Tenant()
    tenant.admit(100, 200, n=2)
    assert tenant.wait_for(50, 75)["Retry-After"] == "3"
    tenant.admit(50, 50)
    tenant.admit(50, 50, name="another \ud800")


def test_without_max_tokens_the_answer_is_charged_as_it_grows():
    tenant = Tenant()
    call = tenant.admit(100, CONTEXT - 100)
    assert tenant.used == 100
    write(call, [3500])
    assert call.meter.headers()["x-ratelimit-reset-tokens"] == "6m0s"


def test_a_call_that_gets_an_error_status_costs_nothing_even_before_its_parts_have_stopped():
    tenant = Tenant()
    call = tenant.admit(100, 100)
    write(call, [80])
    call.fail(Failure(503, "Too late."))
    assert tenant.used == 0


def test_background_work_never_refuses_its_tenants_other_calls():
    tenant = Tenant()
    tenant.serve(100, 5000, [5000], background=True)
    assert tenant.serve(100, 500, [500])["x-ratelimit-remaining-tokens"] == "0"
    assert tenant.wait_for(5, 5)["Retry-After"] == "1"
    # All 5,700 tokens are paid off before there is more of it.
    assert tenant.wait_for(300, 300, background=True)["Retry-After"] == "570"


@given(st.lists(st.tuples(st.integers(1, 900), st.integers(1, 900)), min_size=1, max_size=8))
def test_retry_after_is_neither_early_nor_late_and_the_rate_holds(calls):
    tenant, start, served = Tenant(), 1000.0, 0
    tenant.admit(LIMIT, 1)
    for prompt, output in calls:
        wait = int(tenant.wait_for(prompt, output)["retry-after-ms"]) / 1000
        tenant.now += wait - 0.01
        tenant.wait_for(prompt, output)
        tenant.now += 0.011
        assert served <= (tenant.now - start) * LIMIT / 60
        tenant.serve(prompt, output, [output])
        served += prompt + output


def test_api_processes_count_together(tmp_path):
    first, second = (Tenant(str(tmp_path / "buckets")) for _ in range(2))
    first.admit(300, 300)
    assert second.wait_for(5, 5)["Retry-After"] == "1"


def test_a_full_disk_fails_no_request_and_keeps_the_limits_that_it_can(tmp_path):
    tenant = Tenant(str(tmp_path / "buckets"))
    tenant.admit(300, 300)
    tenant.buckets._database.execute("PRAGMA max_page_count = 1")
    names = [f"{number:0200}" for number in range(50)]
    for name in names:
        tenant.admit(300, 300, name)
    assert tenant.buckets.used(f"all:{names[-1]}", LIMIT) == 0
    assert tenant.wait_for(5, 5)["Retry-After"] == "1"
