"""A report's figures as text, for the terminal and for the page."""

from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from ascend_serving.bench.report import ClassReport, Latency, Report


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _spread(latency: Latency | None) -> str:
    return f"{latency.p50:.0f} / {latency.p90:.0f} / {latency.p99:.0f}" if latency else "-"


def figures(report: Report) -> dict[str, str]:
    failed = (report.rejected, report.cancelled, report.errors)
    target = f"{_shown(report.target_ttft_ms, 'g')} / {_shown(report.target_tpot_ms, 'g')}"
    kept = (report.cache.get(f"{kind}_tokens") for kind in ("pinned", "retained", "evicted"))
    return {
        "arrivals/s": "at once" if report.rate is None else f"{report.rate:.2f}",
        "completed": f"{report.completed} of {report.requests}",
        "rejected / cancelled / errors": " / ".join(map(str, failed)),
        "requests/s": f"{report.requests_per_s:.2f}",
        "output tokens/s": f"{report.output_tokens_per_s:.1f}",
        "TTFT ms p50 / p90 / p99": _spread(report.ttft_ms),
        "TPOT ms p50 / p90 / p99": _spread(report.tpot_ms),
        "token gap ms p50 / p90 / p99": _spread(report.itl_ms),
        "target ms TTFT / TPOT": target,
        "within target": _shown(report.attainment, ".1%"),
        "worst wait s": _shown(report.ttft_ms.max / 1000 if report.ttft_ms else None, ".1f"),
        "goodput requests/s": _shown(report.goodput_per_s, ".2f"),
        "KV use mean / peak": (
            f"{_shown(report.kv_usage_mean, '.0%')} / {_shown(report.kv_usage_peak, '.0%')}"
        ),
        "preemptions": _shown(report.preemptions, "d"),
        "prefix cache hits": _shown(report.cache.get("hit_rate"), ".1%"),
        "tokens pinned / retained / evicted": " / ".join(_shown(n, ".0f") for n in kept),
    }


def class_figures(part: ClassReport) -> dict[str, str]:
    return {
        "done": f"{part.completed} of {part.requests}",
        "shed": str(part.rejected),
        "within target": _shown(part.attainment, ".1%"),
        "tokens out/s": f"{part.output_tokens_per_s:.1f}",
        "TTFT ms p50 / p90 / p99": _spread(part.ttft_ms),
        "TPOT ms p50 / p90 / p99": _spread(part.tpot_ms),
        "cache hits": _shown(part.hit_rate, ".1%"),
    }


def as_tables(report: Report) -> Iterator[Table]:
    # Text() keeps a server's or a user's words from being read as markup.
    table = Table(title=Text(report.label), caption=Text(report.source), show_header=False)
    switches = ", ".join(f"{name}={value}" for name, value in report.switches.items())
    rows = figures(report) | {"switches": switches or "not reported by this server"}
    for name, value in rows.items():
        table.add_row(name, Text(value))
    for message, count in report.error_messages.items():
        table.add_row(f"failed x{count}", Text(message))
    yield table
    if report.classes:
        table = Table("class", *class_figures(report.classes[0]), box=None, padding=(0, 1, 0, 0))
        for part in report.classes:
            table.add_row(Text(part.name), *class_figures(part).values())
        yield table
