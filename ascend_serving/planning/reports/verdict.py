"""What a set of runs shows, in plain words."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ascend_serving.errors import counted
from ascend_serving.planning.reports.report import Report
from ascend_serving.scheduler.job import EVERYONE_ELSE

# Smaller differences are within what another seed changes.
_POINTS, _THROUGHPUT = 0.02, 1.02

Series = Mapping[str, Sequence[Report]]


def seconds(value: float) -> str:
    return f"{value:,.0f} s" if value >= 9.95 else f"{value:.1f} s"


def describe_target(ttft_ms: float | None, tpot_ms: float | None) -> str:
    given = {"TTFT": ttft_ms, "TPOT": tpot_ms}
    return " and ".join(f"{name} {ms:,g} ms" for name, ms in given.items() if ms)


def by_label(reports: Sequence[Report]) -> Series:
    """Each label's runs, by rising load. A saved run of another kind gets a label of its own."""
    kinds: dict[str, list[object]] = defaultdict(list)
    series = defaultdict(list)
    for report in reports:
        kind, known = (report.source, report.switches, _target(report)), kinds[report.label]
        if kind not in known:
            known.append(kind)
        number = known.index(kind) + 1
        series[report.label + (f" ({number})" if number > 1 else "")].append(report)
    return {
        label: sorted(runs, key=lambda run: run.load or float("inf"))
        for label, runs in series.items()
    }


def compared_runs(series: Series) -> dict[str, Report]:
    """For each label, its run at the first label's deciding rate, or else its heaviest."""
    runs = next(iter(series.values()))
    every = [run for others in series.values() for run in others]
    shared = [run for run in runs if sum(_alike(run, other) for other in every) > 1] or runs
    # Past capacity nobody is within target, so take the last rate at which somebody still is.
    carried = [
        run
        for run in shared
        if any(_alike(run, o) and (o.is_met or o.attainment is None) for o in every)
    ]
    deciding = carried[-1] if carried else shared[0]
    return {
        label: next((run for run in others if _alike(run, deciding)), others[-1])
        for label, others in series.items()
    }


def verdict(series: Series) -> list[str]:
    """The first sentence is the finding. The first label is compared with the best of the rest."""
    chosen = compared_runs(series)
    (label, run), *others = chosen.items()
    rest = [*_shortfalls(chosen), *_carried(series)]
    if rivals := [(name, other) for name, other in others if _alike(run, other)]:
        rival = max(rivals, key=lambda pair: _score(pair[1]))
        return [_compare(label, run, *rival), *_waits(label, run, *rival), *rest]
    apart = f"No other run has the load and the target of {label}, so they cannot be ranked."
    described = [_describe(*pair) for pair in chosen.items()]
    return [*described, *([apart] if others else []), *rest]


def _alike(run: Report, other: Report) -> bool:
    return (_rate(run), _target(run)) == (_rate(other), _target(other))


def _target(report: Report) -> tuple[float | None, float | None]:
    return report.target_ttft_ms, report.target_tpot_ms


def _within(report: Report) -> str:
    return "their tenants' targets" if report.tenants_differ else describe_target(*_target(report))


def _shortfalls(runs: Mapping[str, Report]) -> list[str]:
    """A share of all requests can hide a small tenant's."""
    return [
        f"Under {label}, tenant {tenant} falls short of its attainment, with {share:.0%}."
        for label, run in runs.items()
        for tenant, share in (run.short or {}).items()
        if tenant != EVERYONE_ELSE
    ]


def _rate(report: Report) -> str:
    if report.users:
        return f"With {counted(report.users, 'user')}"
    return f"At {report.rate:.3g} requests/s" if report.rate else "With all requests sent at once"


def _score(report: Report) -> float:
    return report.output_tokens_per_s if report.attainment is None else report.attainment


def _describe(label: str, run: Report) -> str:
    if not run.ttft_ms:
        return f"{_rate(run)}, {label} completes none of {counted(run.requests, 'request')}."
    does = f"writes {run.output_tokens_per_s:,.0f} output tokens/s"
    if run.attainment is not None:
        does = f"puts {run.attainment:.0%} of requests within {_within(run)}"
    if run.turns_per_min:
        does += f", at {run.turns_per_min:,.1f} turns a minute"
    return f"{_rate(run)}, {label} {does}. The worst wait is {seconds(run.ttft_ms.max / 1e3)}."


def _compare(label: str, run: Report, name: str, other: Report) -> str:
    own, theirs = _score(run), _score(other)
    if run.attainment is None:
        level = max(own, theirs) <= min(own, theirs) * _THROUGHPUT
        figures = f"{own:,.0f} output tokens/s against {theirs:,.0f}"
    else:
        level = abs(own - theirs) <= _POINTS
        figures = f"{own:.0%} of requests are within {_within(run)}, against {theirs:.0%}"
    if run.turns_per_min and other.turns_per_min:
        figures += (
            f", at {run.turns_per_min:,.1f} turns a minute against {other.turns_per_min:,.1f}"
        )
    standing = "level with" if level else "ahead of" if own > theirs else "behind"
    return f"{_rate(run)}, {label} is {standing} {name}: {figures}."


def _waits(label: str, run: Report, name: str, other: Report) -> list[str]:
    if not (run.ttft_ms and other.ttft_ms):
        return []
    own, theirs = (seconds(latency.max / 1e3) for latency in (run.ttft_ms, other.ttft_ms))
    return [f"The worst wait there is {own} for {label}, and {theirs} for {name}."]


def _carried(series: Series) -> list[str]:
    def highest(runs: Sequence[Report]) -> str:
        load = max((run.load or 0 for run in runs if run.is_met), default=0)
        return f"{load:.3g} {runs[0].unit}" if load else "none"

    loads = "; ".join(
        f"{highest(runs)} for {label}"
        for label, runs in series.items()
        if len(runs) > 1 and runs[0].attainment is not None
    )
    return [f"The highest load tried that reaches the attainment: {loads}."] if loads else []
