"""Figures as text, for the terminal and for the page. Each has one name in both."""

from collections.abc import Iterator, Mapping, Sequence

from rich.table import Table
from rich.text import Text

from ascend_serving.planning.reports.report import ClassReport, Latency, Report
from ascend_serving.planning.reports.verdict import describe_target, seconds

_PERCENTILES = ("p50", "p90", "p99")

Figures = dict[str, str]


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _latency(name: str, latency: Latency | None) -> Figures:
    return {f"{name} {p} ms": _shown(getattr(latency, p, None), ",.0f") for p in _PERCENTILES}


def load_name(report: Report) -> str:
    return "users" if report.users else "requests/s sent"


def load(report: Report) -> str:
    return str(report.users or ("at once" if report.rate is None else f"{report.rate:.3g}"))


def figures(report: Report) -> dict[str, Figures]:
    """In groups that are each narrow enough for a phone."""
    return {
        "Results": {
            "within target": _shown(report.attainment, ".1%"),
            "worst wait": seconds(report.ttft_ms.max / 1000) if report.ttft_ms else "-",
            "turns a minute": _shown(report.turns_per_min, ",.1f"),
            "requests/s completed": f"{report.requests_per_s:.3g}",
            "requests/s within target": _shown(report.goodput_per_s, ".3g"),
            "output tokens/s": f"{report.output_tokens_per_s:,.0f}",
        },
        "Latency": _latency("TTFT", report.ttft_ms) | _latency("TPOT", report.tpot_ms),
        "Requests": {
            "sent": str(report.requests),
            "completed": str(report.completed),
            "rejected": str(report.rejected),
            "cancelled": str(report.cancelled),
            "errors": str(report.errors),
        },
        "Pauses": _latency("token gap", report.itl_ms)
        | {"preemptions": _shown(report.preemptions, "d")},
        "KV cache": {
            "mean KV use": _shown(report.kv_usage_mean, ".0%"),
            "peak KV use": _shown(report.kv_usage_peak, ".0%"),
            "cache hits": _shown(report.cache.get("hit_rate"), ".1%"),
            **{
                f"tokens {kind}": _shown(report.cache.get(f"{kind}_tokens"), ",.0f")
                for kind in ("pinned", "retained", "evicted")
            },
        },
    }


def class_figures(part: ClassReport) -> dict[str, Figures]:
    return {
        "Results": {
            "completed": f"{part.completed} of {part.requests}",
            "rejected": str(part.rejected),
            "target ms": part.target or "-",
            "within target": _shown(part.attainment, ".1%"),
            "output tokens/s": f"{part.output_tokens_per_s:,.0f}",
            "cache hits": _shown(part.hit_rate, ".1%"),
        },
        "Latency": _latency("TTFT", part.ttft_ms) | _latency("TPOT", part.tpot_ms),
    }


def switches(report: Report) -> str:
    listed = ", ".join(f"{name}={value}" for name, value in report.switches.items())
    return listed or "not reported by this server"


def target(report: Report) -> str:
    server = describe_target(report.target_ttft_ms, report.target_tpot_ms) or "none"
    return server + ", where a tenant has none" * report.tenants_differ


def as_tables(report: Report) -> Iterator[Table]:
    # Text() keeps a server's or a user's words from being read as markup.
    whole = Table(title=Text(report.label), caption=Text(report.source), show_header=False)
    rows = {load_name(report): load(report), "target": target(report)}
    for group in figures(report).values():
        rows |= {name: value for name, value in group.items() if value != "-"}
    for name, value in (rows | {"switches": switches(report)}).items():
        whole.add_row(name, Text(value))
    for message, count in report.error_messages.items():
        whole.add_row(f"failed x{count}", Text(message))
    yield whole
    for name in class_figures(report.classes[0]) if report.classes else ():
        yield table("class", [(part.name, class_figures(part)[name]) for part in report.classes])


def table(corner: str, rows: Sequence[tuple[str, Mapping[str, str]]]) -> Table:
    table = Table(corner, box=None, padding=(0, 2, 0, 0), pad_edge=False)
    for name in rows[0][1]:
        table.add_column(name, justify="right")
    for label, cells in rows:
        table.add_row(Text(label), *cells.values())
    return table
