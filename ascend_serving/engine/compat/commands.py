"""The parts of vLLM's command line that our commands build on."""

import argparse
from typing import Any

from ascend_serving.engine.compat.symbol import Symbol

MAKE_ARG_PARSER = Symbol(
    "vllm.entrypoints.common.cli_args:make_arg_parser(parser)",
    "vllm.entrypoints.launchers.cli_args:make_arg_parser(parser)",
    "vllm.entrypoints.openai.cli_args:make_arg_parser(parser)",
)
VALIDATE_SERVE_ARGS = Symbol(
    "vllm.entrypoints.common.cli_args:validate_parsed_serve_args(args)",
    "vllm.entrypoints.launchers.cli_args:validate_parsed_serve_args(args)",
    "vllm.entrypoints.openai.cli_args:validate_parsed_serve_args(args)",
)


def flag_actions(parser: argparse.ArgumentParser) -> dict[str, Any]:
    """The argparse action behind each of a parser's flags."""
    return parser._option_string_actions
