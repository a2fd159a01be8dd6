"""`ascend-serving profile`: fit a step-cost profile to the steps that a server has just run."""

import argparse
import asyncio

from ascend_serving.cli import workload
from ascend_serving.cli.replay import add_server_options
from ascend_serving.errors import UserError


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="ascend-serving profile",
        description="Fit a profile for simulate and plan to the last 2,048 steps of a server that "
        "runs our scheduler. Send it typical traffic first, with `ascend-serving replay`.",
    )
    add_server_options(parser)
    parser.add_argument(
        "--output", type=workload.writable, metavar="FILE", help="default: print it"
    )
    parser.add_argument("--name", default="my device", help="the profile's name in reports")
    options = parser.parse_args(argv)

    import yaml
    from pydantic import ValidationError

    from ascend_serving.bench.profile import fit_profile
    from ascend_serving.bench.replay import Server
    from ascend_serving.scheduler.cost.model import Work

    server = Server(options.url, api_key=options.api_key)
    status = asyncio.run(server.fetch("/v1/ascend_serving/steps"))
    launched = asyncio.run(server.fetch("/v1/ascend_serving/status"))
    try:
        steps = [(Work(*(s[f] for f in Work._fields)), s["seconds"]) for s in status["steps"]]
        facts = {name: status[name] for name in ("kv_tokens", "block_size", "overlapped")}
        facts["tensor_parallel_size"] = launched["launch"].get("tensor_parallel_size") or 1
    except (LookupError, TypeError):
        raise UserError(f"{options.url} is not an ascend-serving server. Check --url.") from None
    source = f"fitted to {len(steps)} steps of a real engine"
    try:
        profile = fit_profile(steps, name=options.name, source=source, **facts)
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(
            f"A profile cannot describe this server: its {fault['loc'][0]} is {fault['input']}. "
            f"{fault['msg']}."
        ) from None
    text = yaml.safe_dump(profile.model_dump(), sort_keys=False, allow_unicode=True)
    if options.output:
        options.output.write_text(text, encoding="utf-8")
    else:
        print(text, end="")
    return 0
