"""What `plan` says, in order, and the same in the terminal and on the page."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape

from rich.console import RenderableType
from rich.text import Text

from ascend_serving.planning.reports import markup, tables
from ascend_serving.planning.reports.nodes import Nodes
from ascend_serving.planning.reports.plans import OURS, VLLM, Plan, Splits


@dataclass(frozen=True)
class Section:
    heading: str = ""
    verdict: Sequence[str] = ()
    tables: Sequence[tuple[str, markup.Rows]] = ()  # each with the name of its first column
    notes: Sequence[str] = ()
    lines: Sequence[str | None] = ()  # to launch with
    charted: Plan | None = None


def of_plans(plans: Sequence[Plan], told: Sequence[Plan]) -> Iterator[Section]:
    """The plans that are `told` in full, then a row for each of the others too."""
    for plan in told:
        yield Section(verdict=[plan.verdict, *[f"For {plan.heading}."] * (len(plans) > 1)])
        yield _details(plan)
    for profile in (plan.profile for plan in told if len(plans) > len(told)):
        rows = [("", plan.row()) for plan in plans if plan.profile == profile]
        yield Section(f"What each target costs on {profile.name}", tables=[("", rows)])


def of_splits(splits: Splits) -> Iterator[Section]:
    yield Section(verdict=[splits.best.verdict, splits.verdict], tables=[("split", splits.rows())])
    yield _details(splits.best)


def of_nodes(nodes: Nodes) -> Iterator[Section]:
    yield Section(verdict=[nodes.verdict])
    if nodes.cards:
        lines = [plan.launch_line for plan in nodes.sides.values()]
        yield Section("Separate nodes", (), [("", nodes.rows())], nodes.notes(), lines)
    yield Section("Replicas that do both", [nodes.together.verdict])
    yield _details(nodes.together)


def _details(plan: Plan) -> Section:
    if not (plan.ours or plan.vllm):
        return Section()
    ours, vllm = plan.figures(plan.ours), plan.figures(plan.vllm)
    found = [("", [(name, {OURS: ours[name], VLLM: vllm[name]}) for name in ours])]
    if rows := plan.tenant_rows():
        found.append(("within target", rows))
    return Section(plan.heading, (), found, plan.notes(), [plan.launch_line], plan)


def as_text(sections: Iterable[Section]) -> Iterator[RenderableType]:
    for section in sections:
        if section.heading:
            yield Text(section.heading)
        if section.verdict:
            yield Text("\n".join([*section.verdict, ""]), style="bold")
        for corner, rows in section.tables:
            yield from (tables.table(corner, rows), Text())
        if section.notes:
            yield Text("\n".join([*section.notes, ""]))
        yield from (Text(f"{line}\n", no_wrap=True) for line in section.lines if line)


def as_page(sections: Iterable[Section]) -> str:
    from ascend_serving.planning.reports import charts

    body = ""
    for section in sections:
        body += f"<h2>{escape(section.heading)}</h2>" * bool(section.heading)
        body += markup.verdict(section.verdict) * bool(section.verdict)
        parts = [markup.table(corner, {"": rows}) for corner, rows in section.tables]
        notes = "".join(f"<li>{markup.prose(note)}" for note in section.notes)
        body += markup.grid(parts, "tables") + f"<ul>{notes}</ul>" * bool(notes)
        body += "".join(f"<pre>{escape(line)}</pre>" for line in section.lines if line)
        if reports := section.charted and section.charted.reports:
            keys = (markup.key(*charts.symbol(i), label) for i, label in enumerate(reports))
            with charts.style():
                drawn = [markup.figure(*c) for c in charts.latency_charts([*reports.values()])]
            body += "<h3>Typical traffic, with each scheduler at its own capacity</h3>"
            body += f"<p>{''.join(keys)}</p>{markup.grid(drawn)}"
    return markup.page("plan", body)
