"""The parts of a self-contained HTML page."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 1200px;
  margin: 1.5em auto; padding: 0 12px; overflow-wrap: break-word }
h1 { font-size: 1em; color: #666; margin: 0 } h2 { margin: 1.8em 0 .3em; font-size: 1.25em }
h3 { margin: .6em 0 .2em; font-size: 1em } p, li { color: #444; max-width: 60em }
.verdict { border-left: 4px solid #0072b2; background: #f2f7fb; padding: .2em 1em; margin: .6em 0 }
.verdict p:first-child { font-size: 1.2em; font-weight: 600; color: #111 }
.grid { display: grid; gap: .8em 2.5em; align-items: start;
  grid-template-columns: repeat(auto-fill, minmax(min(var(--least, 340px), 100%), 1fr)) }
.tables { --least: 500px }
table { border-collapse: collapse; width: 100%; font-size: 14px;
  font-variant-numeric: tabular-nums }
th, td { padding: .25em .4em; border-bottom: 1px solid #e4e4e4; text-align: right }
thead th { vertical-align: bottom; font-weight: 400; color: #555 }
tr > :first-child { text-align: left } td { white-space: nowrap }
tbody th { font-weight: 400; overflow-wrap: anywhere; min-width: 4.6em }
tbody th[colspan] { font-weight: 600; background: #f6f6f6 }
figure { margin: 0 } figcaption { font-size: 14px; color: #444 } svg { width: 100%; height: auto }
code { display: inline-block; font-size: .9em }
.key { margin-right: 1.2em; display: inline-block; overflow-wrap: anywhere }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f6f6f6; padding: .8em }
@media (max-width: 560px) { table { font-size: 11px } th, td { padding: .3em .25em }
  .verdict p:first-child { font-size: 1.05em } }
"""
# A group's heading, which is HTML, and its rows: a name, and figures by column.
Rows = Sequence[tuple[str, Mapping[str, str]]]


def page(kind: str, body: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>ascend-serving {kind}</title><style>{_STYLE}</style>"
        f"<h1>ascend-serving {kind}</h1>{body}</html>"
    )


def verdict(sentences: Iterable[str]) -> str:
    paragraphs = "".join(f"<p>{prose(sentence)}</p>" for sentence in sentences)
    return f'<div class="verdict">{paragraphs}</div>'


def prose(text: str) -> str:
    """A browser would break a flag at any of its hyphens."""
    return re.sub(r"(?<!\S)--[a-z][\w-]*(?: \d+)?", r"<code>\g<0></code>", escape(text))


def key(colour: str, character: str, label: str) -> str:
    mark = f'<span style="color:{colour}">{character}</span>'
    return f'<span class="key">{mark} {escape(label)}</span>'


def figure(caption: str, svg: str) -> str:
    return f"<figure><figcaption>{caption}</figcaption>{svg}</figure>"


def grid(parts: Iterable[str], kind: str = "") -> str:
    return f'<div class="grid {kind}">{"".join(f"<div>{part}</div>" for part in parts)}</div>'


def table(corner: str, groups: Mapping[str, Rows]) -> str:
    """A column with no figure in it is left out."""
    every = [cells for rows in groups.values() for _, cells in rows]
    columns = [name for name in every[0] if any(cells[name] != "-" for cells in every)]
    html = "<table><thead><tr>" + "".join(f"<th>{escape(name)}" for name in (corner, *columns))
    for heading, rows in groups.items():
        html += "<tbody>" + (f'<tr><th colspan="{len(columns) + 1}">{heading}' if heading else "")
        for name, cells in rows:
            html += f"<tr><th>{escape(name)}" + "".join(f"<td>{escape(cells[c])}" for c in columns)
    return html + "</table>"
