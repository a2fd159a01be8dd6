"""A summary as sentences and tables, for the terminal and for the page."""

from collections.abc import Iterator
from itertools import accumulate, islice

from rich.cells import cell_len

from ascend_serving.config.sources.request_log import LoggedTarget
from ascend_serving.errors import counted
from ascend_serving.planning.logs.figures import Figures
from ascend_serving.planning.logs.summary import Span, Summary
from ascend_serving.scheduler.job import EVERYONE_ELSE

_LISTED, _TOLD, _NAME_WIDTH = 20, 3, 20
_PERIOD_ROOM = 44  # the characters that a period's row has left for tenants
Rows = list[tuple[str, dict[str, str]]]


def label(name: str) -> str:
    half = _NAME_WIDTH // 2
    return name if len(name) <= _NAME_WIDTH else f"{name[: half - 1]}…{name[-half:]}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"


def _share(value: float | None) -> str:
    """Rounded down, so that no miss reads as the attainment that it missed."""
    return "-" if value is None else f"{int(value * 1000 + 1e-6) / 1000:.1%}"


def _goal(target: LoggedTarget | None) -> str:
    return f"{100 * target.attainment:g}%" if target else "-"


def findings(summary: Summary) -> Iterator[str]:
    if missed := summary.missed:
        told = "; ".join(
            f"{label(name)} had {_share(tenant.total.within_target)} within target, and should "
            f"have {_goal(tenant.target)}"
            for name, tenant in islice(missed.items(), _TOLD)
        )
        yield f"{counted(len(missed), 'tenant')} missed the attainment: {told}."
    elif summary.total.scored:
        share = _share(summary.total.within_target)
        yield f"Each tenant with a target met its attainment. In all, {share} were within target."
    else:
        yield "No request has a target to be judged by. Give one with --ttft-ms and --tpot-ms."
    if not (comparison := summary.comparison):
        return
    if reasons := comparison.too_different:
        yield f"The two logs are too different to compare: {'; '.join(reasons)}."
        return
    changes = [
        f"{label(name)} went from {_share(old)} to {_share(new)}"
        for name, change in comparison.tenants.items()
        if None not in (old := change.before.within_target, new := change.now.within_target)
    ]
    if changes:
        yield f"Within target at like load, {'; '.join(changes[:_TOLD])}."
    if apart := [label(name) for name in summary.tenants if name not in comparison.tenants]:
        more = f" and {len(apart) - _TOLD:,} more" * (len(apart) > _TOLD)
        yield f"Too few requests at like load to compare: {', '.join(apart[:_TOLD])}{more}."


def notes(summary: Summary) -> Iterator[str]:
    yield f"{_span(summary)} Times are in {summary.time_zone}."
    if summary.before:
        yield f"Before: {_span(summary.before)}"
    if EVERYONE_ELSE in summary.tenants:
        yield f"{EVERYONE_ELSE} has the requests that count for no other tenant."
    if len(summary.tenants) > _LISTED:
        yield f"{_LISTED} of {len(summary.tenants):,} tenants are listed. JSON and CSV have all."


def _span(span: Span) -> str:
    served = {"Model": span.models, "Scheduler": span.schedulers}
    return (
        f"{counted(span.total.requests, 'request')} from {span.start:%F %R} to {span.end:%F %R}."
    ) + "".join(f" {what}: {', '.join(islice(of, _TOLD))}." for what, of in served.items() if of)


def tables(summary: Summary) -> Iterator[tuple[str, str, Rows]]:
    """Each with its title and its first column's, and narrow enough for 80 columns."""
    tenants = summary.foremost(_LISTED)
    parts = [(label(name), tenant.total, tenant.target) for name, tenant in tenants]
    parts += [("(all)", summary.total, None)] * (len(parts) > 1)
    groups = [(name, _groups(figures, target)) for name, figures, target in parts]
    for title in groups[0][1]:
        yield title, "tenant", [(name, cells[title]) for name, cells in groups]
    if rows := list(islice(_changes(summary), 2 * _LISTED)):
        yield "At like load, by the targets of now", "tenant", rows
    each = [(label(name), tenant.total) for name, tenant in tenants]
    if rows := [
        (f"{name}: {why}", {"requests": _number(count)})
        for name, figures in each
        for why, count in figures.refusals.items()
    ]:
        yield "Refusals", "tenant and reason", rows
    if rows := [
        (
            f"{name}: {why}",
            {"requests": _number(n), "missed": _number(f.misses_waited_for.get(why, 0))},
        )
        for name, f in each
        for why, n in islice(f.waited_for.items(), _TOLD)
    ]:
        yield "Why requests waited, most often", "tenant and reason", rows
    judged = [pair for pair in tenants if pair[1].target] if len(tenants) > 1 else []
    used = accumulate(max(cell_len(label(name)), len("100.0%")) + 3 for name, _ in judged)
    judged = judged[: sum(width <= _PERIOD_ROOM for width in used)]
    width = {"month": 7, "day": 10}.get(summary.period, 16)
    rows = []
    for start, figures in summary.periods.items():
        cells = {"requests": _number(figures.requests), "all": _share(figures.within_target)}
        for name, tenant in judged:
            # The space keeps a tenant that is called "all" apart.
            cells[" " + label(name)] = _share(
                getattr(tenant.periods.get(start), "within_target", None)
            )
        rows.append((start[:width].replace("T", " "), cells))
    yield f"Within target, by {summary.period}", summary.period, rows


def _groups(figures: Figures, target: LoggedTarget | None) -> dict[str, dict[str, str]]:
    latencies = {"TTFT": figures.ttft_ms, "TPOT": figures.tpot_ms}
    return {
        "Targets": {
            "TTFT ms": _number(target.ttft_ms if target else None),
            "TPOT ms": _number(target.tpot_ms if target else None),
            "scored": _number(figures.scored),
            "within target": _share(figures.within_target),
            "wanted": _goal(target),
        },
        "Latency in ms": {
            f"{name} {p}": _number(values.get(p))
            for name, values in latencies.items()
            for p in ("p50", "p90", "p99")
        },
        "Requests": {name: _number(count) for name, count in figures.outcomes.items()}
        | {"worst wait ms": _number(figures.worst_wait_ms)},
        "Usage in tokens": {
            name.removesuffix("_tokens"): _number(tokens) for name, tokens in figures.usage.items()
        }
        | {"cache hits": _share(figures.hit_rate)},
    }


def _changes(summary: Summary) -> Iterator[tuple[str, dict[str, str]]]:
    for name, change in summary.comparison.tenants.items() if summary.comparison else ():
        for when, side in (("before", change.before), ("now", change.now)):
            yield (
                f"{label(name)}, {when}",
                {
                    "within target": _share(side.within_target),
                    "TTFT p90 ms": _number(side.ttft_p90_ms),
                    "TPOT p90 ms": _number(side.tpot_p90_ms),
                    "matched": _share(change.matched) if when == "now" else "",
                },
            )
