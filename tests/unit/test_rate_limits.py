"""A tenant's tokens_per_minute, on a clock that the tests move."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from ascend_serving.server.failures import Failure
from ascend_serving.server.rate_limits import EngineRequest, Meter
from ascend_serving.server.token_buckets import TokenBuckets

MODEL = SimpleNamespace(max_model_len=10_000, is_encoder_decoder=False)
LIMIT = 600


class Tenant:
    def __init__(self, database=":memory:"):
        self.now = 1000.0
        self.buckets = TokenBuckets(database, lambda: self.now)

    def admit(self, prompt, max_tokens, name="a", **params):
        request = EngineRequest(
            {"type": "token", "prompt_token_ids": [1] * prompt},
            SamplingParams(max_tokens=max_tokens, **params),
        )
        meter = Meter(self.buckets, name, LIMIT, MODEL)
        meter.reserve([request])
        return meter, request

    def serve(self, prompt, max_tokens, results, **params):
        meter, request = self.admit(prompt, max_tokens, **params)
        with meter.counting(request, new_prompt=True) as count:
            for lengths in results:
                count(result(lengths))
        return meter.headers()

    def wait_for(self, *request):
        with pytest.raises(Failure) as refusal:
            self.admit(*request)
        return refusal.value.response("/v1/completions").headers

    @property
    def used(self):
        return self.buckets.used("a", LIMIT)


def result(lengths):
    choices = [SimpleNamespace(index=i, token_ids=[1] * n) for i, n in enumerate(lengths)]
    return SimpleNamespace(outputs=choices)


@pytest.mark.parametrize(
    ("kind", "results"),
    [
        (RequestOutputKind.DELTA, [(1, 1), (4, 9)]),
        (RequestOutputKind.CUMULATIVE, [(1, 1), (5, 10)]),
        (RequestOutputKind.FINAL_ONLY, [(5, 10)]),
    ],
)
def test_a_call_costs_its_usage_and_the_headers_say_what_is_left(kind, results):
    assert Tenant().serve(100, 200, results, n=2, output_kind=kind) == {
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
    meter, request = tenant.admit(100, MODEL.max_model_len - 100)
    assert tenant.used == 100
    with meter.counting(request, new_prompt=True) as count:
        count(result([3500]))
        assert meter.headers()["x-ratelimit-reset-tokens"] == "6m0s"


def test_a_call_that_the_engine_refuses_costs_nothing():
    tenant = Tenant()
    meter, request = tenant.admit(100, 100)
    with pytest.raises(KeyError), meter.counting(request, new_prompt=True):
        raise KeyError
    assert tenant.used == 0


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
        tenant.serve(prompt, output, [[output]])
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
    assert tenant.buckets.used(names[-1], LIMIT) == 0
    assert tenant.wait_for(5, 5)["Retry-After"] == "1"
