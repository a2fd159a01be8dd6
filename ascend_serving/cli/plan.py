"""`ascend-serving plan`: whether to switch from vLLM's scheduler, and the replicas needed."""

import argparse
import json
import math
import sys
import time
from typing import TYPE_CHECKING

from ascend_serving.cli import workload
from ascend_serving.cli.flags import (
    command_parser,
    parse_simulated_line,
    prepare_for_reading,
    prepare_for_simulating,
    refuse_keys_quickly,
    split_options,
)
from ascend_serving.cli.profile import CARDS
from ascend_serving.cli.simulate import DEFAULT_PROFILE, split_traces
from ascend_serving.config.sources.model import require_folder
from ascend_serving.errors import UserError

if TYPE_CHECKING:
    from ascend_serving.planning.planner import Answer

_SYNTHETIC_REQUESTS = 1000
_LEAST_REQUESTS = 20
_MOST_CARDS = 1024
_LINE_EVERY = 10  # seconds, where progress goes to a file
_SLO = ("ttft_ms", "tpot_ms", "max_ttft_ms", "attainment")


def _parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "plan",
        "[TRACE]... [--profile P]... [--ttft-ms MS] [--tpot-ms MS] [options] [launch flags]\n"
        "       %(prog)s [TRACE]... --model MODEL --card CARD [--cards N] [options] [launch flags]",
        "Find, by simulation, the load that one replica holds within a target, under our\n"
        "scheduler and under vLLM's at its best. With no target, it tries several.\n"
        "It simulates a sample of the trace's busiest hour, or with\n"
        "--requests N all of the first N requests.",
    )
    add, positive = parser.add_argument, workload.positive
    add("--profile", action="append", metavar="P", help="a file or a shipped name; may be repeated")
    add("--rate", type=positive, help="requests a second to carry (default: the trace's)")
    add("--users", type=workload.users, metavar="N", help="or N clients, each in a closed loop")
    add("--attainment", type=positive, metavar="SHARE", help="default: each slo's, or 0.9")
    add("--max-ttft-ms", type=positive, metavar="MS", help="the longest wait (default: 10 TTFTs)")
    add("--spare", type=workload.whole, nargs="?", const=1, default=0, help="replicas to add")
    add("--model", help="the model to name in the launch line, and to estimate with --card")
    add("--card", help=f"estimate the profile: {CARDS}")
    add("--cards", type=workload.count, metavar="N", help="compare the ways to split N cards")
    add("--disaggregate", action="store_true", help="also plan separate prefill and decode nodes")
    add("--decode-profile", metavar="P", help="the decode nodes' profile, where it differs")
    add("--json", action="store_true", help="print the result as JSON")
    add("--html", type=workload.writable, metavar="FILE", help="write one self-contained page")
    workload.add_trace_options(parser)
    return parser


def run(argv: list[str]) -> int:
    parser = _parser()
    names, argv = split_traces(argv)
    options, flags = split_options(parser, argv)
    refuse_keys_quickly(flags)
    options.disaggregate |= bool(options.decode_profile)
    _check_options(options, parser)

    from ascend_serving.profiles.estimate.card import read_card
    from ascend_serving.profiles.profile import read_profile

    if card := options.card and read_card(options.card):
        require_folder(options.model)
    profiles = [read_profile(name) for name in options.profile or [DEFAULT_PROFILE]]
    decode = options.decode_profile and read_profile(options.decode_profile, "--decode-profile")
    trace = workload.load_trace(names, options, _SYNTHETIC_REQUESTS)
    if len(trace) < _LEAST_REQUESTS:
        raise UserError(f"A plan needs at least {_LEAST_REQUESTS} requests. Use a longer trace.")
    if (load := options.users or options.rate or trace.rate) == math.inf:
        raise UserError("The traffic has no finite rate. Give --rate in requests a second.")
    progress = _Progress()
    progress.show("Loading vLLM")
    prepare_for_reading() if card else prepare_for_simulating()

    from ascend_serving.planning import workers
    from ascend_serving.planning.planner import Planner
    from ascend_serving.planning.question import Question, timed
    from ascend_serving.planning.splits import estimated_profiles
    from ascend_serving.simulation.replica import NOT_GIVEN, context_of, with_ranks_of

    line, warn = parse_simulated_line(flags, parser, **NOT_GIVEN), workload.warn
    progress.show("")
    workers.watcher.set(progress.left)
    if card:
        profiles = estimated_profiles(options.model, card, options.cards, line, trace, warn)
    else:
        profiles = [with_ranks_of(line, profile, warn) for profile in profiles]
    context = min(context_of(line, profile) for profile in profiles)
    question = Question(
        workload.sessions_of(trace, context, options)
        if options.users
        else timed(trace, load, warn),
        load,
        line,
        flags,
        {key: value for key in _SLO if (value := getattr(options, key))},
        options.model or "MODEL",
        options.requests,
        options.spare,
        options.seed,
    )
    planner = Planner(question, profiles, card, warn)
    if options.disaggregate:
        answer = planner.nodes(decode)
    else:
        answer = planner.splits(options.cards) if options.cards else planner.targets()
    progress.show("")
    _show(answer, load, options)
    return 0 if answer.is_met else 1


def _check_options(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    if (options.attainment or 0) > 1:
        parser.error("--attainment is a share: give 0.9 for 90%")
    if options.card and not options.model:
        parser.error("--card estimates a profile for a model. Give --model too")
    if options.card and options.profile:
        parser.error("--card estimates the profile, so it takes no --profile")
    if options.cards and not (options.card or options.profile):
        parser.error("--cards needs --model and --card, or one --profile for each split")
    if (options.cards or 0) > _MOST_CARDS:
        parser.error(f"--cards should be at most {_MOST_CARDS}")
    if math.inf in (options.ttft_ms, options.tpot_ms, options.max_ttft_ms):
        parser.error("a plan needs a finite target. Leave the flag out to try several")
    if options.disaggregate and (options.users or options.cards or len(options.profile or ()) > 1):
        parser.error(
            "separate nodes are planned for one profile and a rate of requests. Leave out "
            "--users and --cards, and give the decode nodes' profile as --decode-profile"
        )


class _Progress:
    """On a terminal each line replaces the last."""

    def __init__(self) -> None:
        self._last = -math.inf

    def show(self, text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
        elif text:
            print(text, file=sys.stderr, flush=True)

    def left(self, seconds: float) -> None:
        if sys.stderr.isatty() or time.monotonic() > self._last + _LINE_EVERY:
            self._last, five = time.monotonic(), 5 * max(1, round(seconds / 5))
            left = f"{five} s" if five < 120 else f"{seconds / 60:.0f} min"
            self.show(f"Simulating, about {left} left")


def _show(answer: "Answer", load: float, options: argparse.Namespace) -> None:
    from rich.console import Console

    from ascend_serving.planning.reports.outline import as_page, as_text

    if options.json:
        asked = {"version": 1, "rate": None if options.users else load, "users": options.users}
        plans = [plan.as_json() for plan in answer.plans]
        print(json.dumps(asked | {"plans": plans} | answer.more, indent=2))
    else:
        for part in as_text(answer.sections):
            # A wrapped launch line could not be pasted.
            Console().print(part, soft_wrap=getattr(part, "no_wrap", None) is True)
    if options.html:
        options.html.write_text(as_page(answer.sections), encoding="utf-8")
