"""Replay against a server that fails in each way that a real one may."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from ascend_serving.cli.main import main
from ascend_serving.planning.reports.report import make_report
from ascend_serving.planning.score import Goal
from ascend_serving.scheduler.job import Target
from ascend_serving.traces.clients import OpenLoop
from ascend_serving.traces.replay import Server, replay
from tests.support.harness import trace


async def completions(request):
    body = await request.json()
    if body["user"] == "busy":
        return web.Response(status=429)
    response = web.StreamResponse()
    await response.prepare(request)
    events = [{"choices": [{"text": "a", "finish_reason": None}]}]
    if body["user"] == "fine":
        usage = {"completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 5}}
        events += [{"choices": [{"text": "b", "finish_reason": "length"}]}, {"usage": usage}]
    if body["user"] == "failing":
        events.append({"error": {"message": "it broke"}})
    for event in events:
        await response.write(f"data: {json.dumps(event)}\n\n".encode())
    await asyncio.sleep(60 * (body["user"] == "silent"))
    return response


def test_every_failure_is_counted_and_is_a_miss():
    async def run():
        app = web.Application()
        app.router.add_post("/v1/completions", completions)
        workload = trace(*[(0, 10, 2)] * 5, tenant=["fine", "busy", "cut", "failing", "silent"])
        async with TestServer(app) as server:
            return await replay(
                OpenLoop(workload), Server(str(server.make_url("/v1")), "m"), timeout=2
            )

    report = make_report(asyncio.run(run()), Goal(Target(60, 60)))
    assert (report.completed, report.rejected, report.errors, report.cancelled) == (1, 1, 2, 1)
    assert report.attainment == 0.2
    assert {c.name: c.hit_rate for c in report.classes if c.attainment} == {"tenant fine": 0.5}


def run_against(routes, words):
    async def run():
        app = web.Application()
        app.add_routes(routes)
        async with TestServer(app) as server:
            return await asyncio.to_thread(
                main, [*words.split(), "--url", str(server.make_url(""))]
            )

    return asyncio.run(run())


def answering(status=200, **body):
    async def answer(request):
        return web.json_response(body, status=status)

    return [web.get("/v1/ascend_serving/{route}", answer)]


@pytest.mark.parametrize("command", ["status", "profile"])
@pytest.mark.parametrize(
    ("routes", "cause"),
    [([], "does not run our scheduler"), (answering(401), "--api-key"), (answering(503), "log")],
)
def test_a_server_that_answers_is_not_called_down(command, routes, cause, capsys):
    assert run_against(routes, command) == 2
    message = capsys.readouterr().err
    assert cause in message and "is up" not in message


@pytest.mark.parametrize(
    ("routes", "cause"),
    [
        (answering(engines=[{"tenants": {"gold": {}}}]), "a tenant's key"),
        (answering(engines=[{"tenants": {"*": {}, "gold": {}}}]), None),
        ([], "does not run our scheduler"),
    ],
)
def test_a_split_that_the_server_cannot_see_is_named(routes, cause, capsys):
    routes = [*routes, web.post("/v1/completions", completions)]
    assert run_against(routes, "replay synthetic --requests 1 --model m --tenant-mix fine:1") == 0
    warnings = capsys.readouterr().err
    assert cause in warnings if cause else "Warning" not in warnings


@pytest.mark.parametrize("source", ["the server", "a launch file"])
def test_each_tenant_is_judged_by_its_own_target(source, capsys, tmp_path):
    tenants = {"fine": {"slo": {"ttft_ms": 6e4, "tpot_ms": 6e4}}, "busy": {"background": True}}
    keys = {"slo": {"ttft_ms": 1e-6, "tpot_ms": 1e-6}, "tenants": tenants}
    words = "replay synthetic --requests 8 --rate inf --model m --tenant-mix fine:1,busy:1 --json"
    routes = [web.post("/v1/completions", completions)]
    if source == "the server":
        routes += answering(targets=keys)
    else:
        (tmp_path / "keys.json").write_text(json.dumps({"ascend_scheduler_config": keys}))
        words += f" --additional-config @{tmp_path}/keys.json"
    assert run_against(routes, words) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["attainment"] == 1 and 0 < report["rejected"] < 8


def test_users_wait_for_each_answer_and_send_prompts_that_extend_each_other(capsys):
    prompts, flying, most = [], set(), [0]

    async def models(request):
        return web.json_response({"data": [{"id": "m", "max_model_len": 1500}]})

    async def complete(request):
        body = await request.json()
        prompts.append(body["prompt"])
        flying.add(id(body))
        most.append(len(flying))
        await asyncio.sleep(0.01)
        flying.remove(id(body))
        event = {"choices": [{"text": "a", "finish_reason": "length"}]}
        return web.Response(text=f"data: {json.dumps(event)}\n\n")

    routes = [web.get("/v1/models", models), web.post("/v1/completions", complete)]
    words = "replay synthetic-agents --users 3 --requests 40 --max-pause 0 --prompt-scale 0.125"
    assert run_against(routes, f"{words} --output-scale 0.1 --json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["users"], report["completed"]) == (3, 40) and report["turns_per_min"] > 0
    assert max(most) == 3 and max(map(len, prompts)) < 1500
    extending = [any(p[: len(q)] == q for q in prompts[:i]) for i, p in enumerate(prompts)]
    assert sum(extending) > 0.7 * len(prompts)
