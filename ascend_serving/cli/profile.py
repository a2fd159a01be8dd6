"""`ascend-serving profile`: estimate a step-cost profile, or fit one to a server's steps."""

import argparse
import asyncio
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ascend_serving.cli import workload
from ascend_serving.cli.flags import prepare_for_reading, prepare_for_simulating
from ascend_serving.errors import UserError

if TYPE_CHECKING:
    from ascend_serving.profiles.profile import Profile

CARDS = "910b, 910b2, 910b3, 910b4, a3, 950, 310p, a100, h100, h200, rtx-pro-6000, or a file"
_MAX_CARDS = 1024
# With no --max-model-len, a model fits if there is room for one request this long.
_SHORT_CONTEXT = 4096
_LEAST_KV_TOKENS = 1024
_KV_BYTES = {"auto": None, "bfloat16": 2, "float16": 2}
_KV_BYTES |= dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "int8"), 1)
_TOLERATED = 0.25
_BUSY_HOST = (
    " Plans with this profile will be as far off. If other work took the server's cores, or it was "
    "overloaded, fit again without that."
)


def run(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.url is None and not (options.model and options.card):
        parser.error("give --model and --card for an estimate, or --url for a fit")
    if options.url is not None and (options.model or options.card):
        parser.error("--url fits a profile to that server, so it takes no --model or --card")

    import yaml
    from pydantic import ValidationError

    try:
        profile = _estimate(options) if options.url is None else _fit(options)
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(
            f"A profile cannot describe this {'server' if options.url else 'model and card'}: its "
            f"{fault['loc'][0]} is {fault['input']}. {fault['msg']}."
        ) from None
    text = yaml.safe_dump(profile.model_dump(), sort_keys=False, allow_unicode=True)
    if options.output and options.output.suffix.lower() not in (".yaml", ".yml"):
        text = profile.model_dump_json(indent=2) + "\n"  # Any other name is read as JSON.
    if options.output:
        options.output.write_text(text, encoding="utf-8")
    else:
        print(text, end="")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ascend-serving profile",
        description="Make a step-cost profile for simulate, plan and serve --emulate.",
    )
    add = parser.add_argument
    add("--output", type=workload.writable, metavar="FILE", help="default: print it")
    add("--name", help="the profile's name in reports")

    add = parser.add_argument_group("Estimate it from a model's config and a card").add_argument
    add("--model", help="a folder with config.json, or a name on the hub")
    add("--card", help=CARDS)
    add("--revision", help="the model's branch, tag or commit on the hub")
    add("--tensor-parallel-size", "-tp", type=_cards, default=1, metavar="N")
    add("--data-parallel-size", "-dp", type=_cards, default=1, metavar="N")
    add("--enable-expert-parallel", "-ep", action="store_true")
    add(
        "--quantization",
        "-q",
        metavar="FORMAT",
        help="none, fp8, w8a8, w8a16, w4a8 or w4a16; default: the checkpoint's",
    )
    add("--graphs", choices=("full", "piecewise", "none"), default="full", help="of decodes")
    add("--kv-cache-dtype", choices=_KV_BYTES, default="auto", help="default: the checkpoint's")
    add("--gpu-memory-utilization", type=_share, default=0.9, metavar="SHARE", help="default: 0.9")
    add("--max-model-len", type=_tokens, metavar="N", help="refuse unless such a request fits")
    add(
        "--mean-context",
        type=_tokens,
        default=2048,
        metavar="N",
        help="a running request's mean tokens, for layers with a window or a state; default: 2048",
    )

    add = parser.add_argument_group(
        "Or fit it to a server's last 2,048 steps",
        "The server runs our scheduler, or has ASCEND_SERVING_REQUEST_LOG set. Send it typical "
        "traffic first, with `ascend-serving replay`.",
    ).add_argument
    add("--url", help="the server, such as http://127.0.0.1:8000")
    add("--api-key", default=os.environ.get("OPENAI_API_KEY"), help="default: $OPENAI_API_KEY")
    return parser


def _cards(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_CARDS):
        raise argparse.ArgumentTypeError(f"give a whole number from 1 to {_MAX_CARDS}")
    return int(text)


def _tokens(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 100_000_000):
        raise argparse.ArgumentTypeError("give a whole number of tokens, such as 32768")
    return int(text)


def _share(text: str) -> float:
    if (share := workload.positive(text)) > 1:
        raise argparse.ArgumentTypeError("give a share up to 1, such as 0.9")
    return share


def _estimate(options: argparse.Namespace) -> "Profile":
    from ascend_serving.profiles.estimate.card import read_card
    from ascend_serving.profiles.estimate.costs import estimate
    from ascend_serving.profiles.estimate.deployment import Deployment, Graphs
    from ascend_serving.profiles.estimate.model_files import CONFIG, read_model

    card = read_card(options.card)
    place = Path(options.model)
    source = str(place.parent) if place.name == CONFIG else options.model
    prepare_for_reading()
    model, precision = read_model(
        source, options.revision, options.quantization, _KV_BYTES[options.kv_cache_dtype]
    )
    deployment = Deployment(
        model,
        card,
        precision,
        options.tensor_parallel_size,
        options.data_parallel_size,
        options.enable_expert_parallel,
        options.gpu_memory_utilization,
        options.mean_context,
        Graphs(options.graphs),
    )
    longest = options.max_model_len or min(model.max_length, _SHORT_CONTEXT)
    deployment.check(max(longest, _LEAST_KV_TOKENS))
    if deployment.kv_tokens < model.max_length and not options.max_model_len:
        workload.warn(
            f"the KV cache holds {deployment.kv_tokens:,} tokens, and the model's context is "
            f"{model.max_length:,}. Serve it with a lower --max-model-len."
        )
    cards = f"{deployment.cards} x {card.name}" if deployment.cards > 1 else card.name
    return estimate(deployment, options.name or f"{Path(source).absolute().name} on {cards}")


def _fit(options: argparse.Namespace) -> "Profile":
    from ascend_serving.profiles.fit import fit_server
    from ascend_serving.traces.replay import Server

    server = Server(options.url, api_key=options.api_key)
    status = asyncio.run(server.fetch("/v1/ascend_serving/steps"))
    profile = fit_server(status, options.name or "my device")
    prepare_for_simulating()

    from ascend_serving.cli.flags import parse_simulated_line
    from ascend_serving.planning.validation import against_served

    line = parse_simulated_line(status.get("flags", []))
    error, words = against_served(profile, line, status.get("requests", []))
    if error is None or error > _TOLERATED:
        workload.warn(words + _BUSY_HOST * bool(error))
    else:
        print(words, file=sys.stderr)
    return profile.model_copy(update={"error": error})
