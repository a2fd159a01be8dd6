"""Dispatch to a command. Only the chosen one is imported, so `--help` answers at once."""

import argparse
import io
import sys
from importlib import import_module, metadata

from ascend_serving.errors import UserError

COMMANDS = {
    "serve": "run the OpenAI-compatible server",
    "check": "resolve a launch line without weights or a device",
    "doctor": "show the device, the versions, and each op's self-check and speed",
    "status": "show why requests wait on a running server, and which limit binds",
    "replay": "send a trace to an OpenAI-compatible server and report",
    "simulate": "run a trace through the real schedulers on a virtual clock",
    "plan": "compare with vLLM at its best: the gain, the cards needed, and the launch line",
    "report": "score request logs for each tenant and period, and compare with earlier ones",
    "profile": "estimate a step-cost profile for a model and a card, or fit one to a server",
}


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="ascend-serving",
        description="Serve language models on Ascend NPUs, CUDA or the CPU, to a latency target.",
    )
    parser.add_argument("--version", action="version", version=metadata.version("ascend-serving"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, job in COMMANDS.items():
        commands.add_parser(name, help=job)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    try:
        return import_module(f"ascend_serving.cli.{command}").run(argv[1:])
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
