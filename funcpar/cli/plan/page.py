"""Renders a `Budget` as one web page, which has no script and needs no other file."""

import html
import string
from collections.abc import Sequence
from importlib import resources

from funcpar.cli.plan import text
from funcpar.cli.plan.budget import Budget, Row
from funcpar.cli.plan.chart import Series, chart

_GIB = 1 << 30


def budget_page(budget: Budget) -> str:
    """Returns the HTML of the page: what is assumed, charts of speed and memory, and the table."""
    here, report = resources.files(__package__), resources.files("funcpar.report")
    styles = [folder.joinpath("page.css").read_text(encoding="utf-8") for folder in (report, here)]
    facts = text.assumed_facts(budget.assumptions).items()
    rows = [_table_row("td", text.cells_of(row), "" if row.fits else "no-fit") for row in budget.rows]
    return string.Template(here.joinpath("page.html").read_text(encoding="utf-8")).substitute(
        style="\n".join(styles),
        title=html.escape(text.title_of(budget)),
        caveat=text.CAVEAT,
        assumed="".join(f"<dt>{subject}</dt><dd>{html.escape(fact)}</dd>" for subject, fact in facts),
        charts="\n".join([*_speed_charts(budget.rows), _memory_chart(budget.rows)]),
        header=_table_row("th", text.HEADER),
        rows="\n".join(rows),
        notes="".join(f'<p class="warning">{html.escape(note)}</p>' for note in text.notes_of(budget)),
    )


def _speed_charts(rows: Sequence[Row]) -> list[str]:
    counts = [row.devices for row in rows]
    in_all = {row.devices: row.tokens_per_second for row in rows if row.tokens_per_second}
    per_device = {count: speed / count for count, speed in in_all.items()}
    return [
        chart(title, counts, [Series("predicted", "speed", speeds)], text.show_count)
        for title, speeds in [("Tokens per second", in_all), ("Tokens per second and device", per_device)]
    ]


def _memory_chart(rows: Sequence[Row]) -> str:
    series = [
        Series("limit", "limit", {row.devices: row.memory_limit / _GIB for row in rows}),
        Series("predicted peak", "peak", {row.devices: row.peak_memory / _GIB for row in rows if row.fits}),
        Series("does not fit", "over", {row.devices: row.peak_memory / _GIB for row in rows if not row.fits}),
    ]
    return chart("Memory on a device, in GiB", [row.devices for row in rows], series, "{:.4g}".format)


def _table_row(tag: str, cells: Sequence[str], style: str = "") -> str:
    marked = [
        f'<{tag} class="{"number" if name in text.NUMBER_COLUMNS else ""}">{html.escape(cell)}</{tag}>'
        for name, cell in zip(text.HEADER, cells)
    ]
    return f'<tr class="{style}">{"".join(marked)}</tr>'
