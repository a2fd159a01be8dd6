"""Parse a launch line: every `vllm serve` flag, and the flags that old lines carry."""

import argparse
import atexit
import gc
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from ascend_serving.config.errors import LaunchError, nearest
from ascend_serving.config.sources.model import MODELSCOPE, prepare_modelscope, require_folder

_OBJECTS_PER_COLLECTION = 100_000
_CONFIG = ("--additional-config", "--additional_config")
OLD_FLAGS: dict[str, dict[str, Any]] = {
    "--preemption-mode": {"metavar": "{recompute,swap}"},
    "--swap-space": {"metavar": "GIB"},
    "--num-scheduler-steps": {"type": int},
    "--priority-weights": {"metavar": "NAME:WEIGHT,..."},
}
NO_MODEL = "No model is named. Give its folder or its name on the hub first."
LINE_HELP = """\
Every `vllm serve` flag is accepted; --help=all lists them, and --help=WORD searches them.
Our settings go in --additional-config, as JSON, @FILE (JSON or YAML) or @PRESET:

  --additional-config '{"ascend_scheduler_config": {"enabled": true,
      "chunked_prefill_enabled": true, "slo": {"ttft_ms": 2000, "tpot_ms": 50}}}'

Old lines may also carry --preemption-mode, --swap-space, --num-scheduler-steps,
--priority-weights and --scheduling-policy wfq."""


def command_parser(name: str, usage: str, description: str) -> argparse.ArgumentParser:
    """The parser for a command's own options. Read the line from `parse_known_args`' rest."""
    return argparse.ArgumentParser(
        prog=f"ascend-serving {name}",
        usage=f"%(prog)s {usage}",
        description=description,
        epilog=LINE_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def split_options(
    parser: argparse.ArgumentParser, argv: list[str]
) -> tuple[argparse.Namespace, list[str]]:
    """A command's own options, and the launch line."""
    searches = [arg for arg in argv if arg.startswith("--help=")]
    options, line = parser.parse_known_args([arg for arg in argv if arg not in searches])
    return options, line + searches


def refuse_keys_quickly(line: list[str]) -> None:
    """Faults in our own keys, without the ten seconds that vLLM's import takes."""
    from ascend_serving.config.modelarts.retired import without_retired
    from ascend_serving.config.schema import read_our_keys
    from ascend_serving.config.sources.files import read_additional_config

    if any(word.startswith(tuple(f"{flag}." for flag in _CONFIG)) for word in line):
        return  # only vLLM's parser joins such parts
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*_CONFIG, nargs="?")
    text = parser.parse_known_args(line)[0].additional_config or "{}"
    if text.startswith("@/") and os.access(text[1:], os.F_OK) and not Path(text[1:]).is_file():
        return  # a pipe can be read only once
    read_our_keys(without_retired(read_additional_config(text)))


def refuse_launch_quickly(line: list[str]) -> None:
    """Also a model's folder that is not there, and a bad keys file."""
    from ascend_serving.config.sources.api_keys import read_tenant_keys

    if any(word.startswith("--help") for word in line):
        return
    refuse_keys_quickly(line)
    if not line:
        raise LaunchError(NO_MODEL)
    prepare_modelscope()
    require_folder("" if line[0].startswith("-") else line[0])
    read_tenant_keys()


def prepare_environment(on_npu: bool) -> None:
    """Make vLLM load the right plugins. Call this before importing it."""
    prepare_modelscope()
    points = [
        point
        for group in ("vllm.general_plugins", "vllm.platform_plugins")
        for point in metadata.entry_points(group=group)
    ]
    unwanted = {p.name for p in points if p.module.startswith("vllm_ascend") and not on_npu}
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None or unwanted:
        names = {p.name for p in points} if allowed is None else set(allowed.split(","))
        wanted = {"ascend_serving", "ascend"} if on_npu else {"ascend_serving"}
        os.environ["VLLM_PLUGINS"] = ",".join(sorted((names | wanted) - unwanted - {""}))


def keep_stdout_clean() -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")


def prepare_for_reading() -> None:
    """For commands that only read a line: no device is touched."""
    os.environ["ASCEND_SERVING_DEVICE"] = "cpu"
    keep_stdout_clean()
    prepare_environment(on_npu=False)
    # Importing vLLM makes a million objects, and each full collection, or the exit, walks them all.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)


def prepare_for_simulating() -> None:
    """A simulation reads no model, so it needs no hub's client."""
    os.environ.pop(MODELSCOPE, None)
    prepare_for_reading()


def parse_line(
    line: list[str], command: argparse.ArgumentParser | None = None, **defaults: int
) -> argparse.Namespace:
    """`command` has the options that a misspelt flag may also have meant."""
    import yaml
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from ascend_serving.engine.compat import commands

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            if unknown := re.match(r"unrecognized arguments: .*?(--[\w-]+)", message):
                known = [*commands.flag_actions(self), *commands.flag_actions(command or self)]
                match = nearest(unknown[1], known, cutoff=0.8)
                message += f". Did you mean {match}?" if match else ". Search with --help=WORD."
            raise LaunchError(message.removeprefix("argument --additional-config: "))

    parser = commands.MAKE_ARG_PARSER.get()(Parser(prog="ascend-serving serve"))
    parser.set_defaults(our_command=True, subparser="serve", **defaults)
    old = parser.add_argument_group("OldFlags", "Flags that vLLM has removed.")
    for flag, keywords in OLD_FLAGS.items():
        old.add_argument(flag, **keywords)
    policy = commands.flag_actions(parser)["--scheduling-policy"]
    policy.type, policy.choices = str.lower, [*policy.choices, "wfq"]

    try:
        args = parser.parse_args(line)
        commands.VALIDATE_SERVE_ARGS.get()(args)
    except LaunchError:
        raise
    except (OSError, TypeError, ValueError, AssertionError, yaml.YAMLError) as error:
        raise LaunchError(str(error)) from None
    except IndexError:  # vLLM's parser reads past the end
        raise LaunchError(f"{line[-1]} has no value. Give it one.") from None
    except (AttributeError, RecursionError):
        raise LaunchError("The --config file must hold flags, as `name: value` lines.") from None
    if args.model_tag is None and args.model == parser.get_default("model") not in line:
        raise LaunchError(NO_MODEL)
    args.model = args.model_tag or args.model
    require_folder(args.model)
    return args


def parse_simulated_line(
    flags: list[str], command: argparse.ArgumentParser | None = None, **defaults: int
) -> argparse.Namespace:
    """A profile stands for the model. vLLM looks up any name that is no folder, even offline."""
    from ascend_serving.engine.compat import check

    check.require_if_untested([check.Part.COMMANDS])
    line = parse_line([os.curdir, *flags], command, **defaults)
    line.tokenizer = None
    return line
