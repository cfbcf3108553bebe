"""A report in GitHub's Markdown. Names stand in code spans, where no markup, link, mention or formula is read."""

import re
from collections.abc import Sequence

from planc.base.text import printable, wrapped
from planc.reporting.content import Content
from planc.reporting.findings import Findings, findings
from planc.reporting.frontier import FrontierView

LAYER_CHARACTERS, SECTION_CHARACTERS, LINES_CHARACTERS = 36_000, 5_000, 4_000
"""GitHub refuses a comment of more than 65,536 characters."""
NAMES_PER_REASON = 4


def markdown(report: Content) -> str:
    found = findings(report)
    heading = f"### planc: {_code(found.title)}"
    if found.comparison:
        relation, _, other = found.comparison.partition(" ")
        heading += f" {relation} {_code(other)}"
    parts = [heading, _lines(report.verdict()), _table(*report.totals_cells()), _frontier(report), _layers(report)]
    return "\n\n".join(filter(None, [*parts, _gates(found), _fixed(found), _lines(report.remarks())]))


def _lines(sentences: Sequence[str]) -> str:
    """In a fence, since they hold names."""
    text = "\n".join(line for sentence in sentences for line in wrapped(sentence))[:LINES_CHARACTERS]
    fence = _fence(text, 3)
    return f"{fence}\n{text}\n{fence}" if text else ""


def _frontier(report: Content) -> str:
    if not report.search:
        return ""
    view, rows = FrontierView(report.search, report.agreement), []
    for entry in view.list_entries():
        name, *figures = view.format_cells(entry)
        rows.append([_code(name), entry.point.cuts and _code(entry.point.cuts), *figures])
    listed = _table(["model", "cuts", *view.get_header()[1:]], rows, text_columns=2)
    return _folded(f"Models measured: {len(rows):,}", f"{listed}\n\n{_lines([view.describe_method()])}")


def _layers(report: Content) -> str:
    """With a baseline, only the layers that changed."""
    header, cells = report.cells()
    pairs = zip(report.layers, cells, strict=False)
    changed = (row for layer, row in pairs if layer.figures != layer.baseline or layer.fate)
    rows = [[_code(name), _code(op), *rest] for name, op, *rest in changed]
    if not rows:
        return "No layer changed." if report.baseline else ""
    summary = (
        f"Layers changed: {len(rows):,} of {len(report.layers):,}" if report.baseline else f"Layers: {len(rows):,}"
    )
    return _folded(summary, _table(header, rows, text_columns=2, limit=LAYER_CHARACTERS))


def _gates(found: Findings) -> str:
    rows = [
        [
            _code(module.name),
            ", ".join(f"b{index} {gate:.3g}" for index, gate in enumerate(module.gates, 1)),
            module.kept or "",
        ]
        for module in found.modules
    ]
    summary = f"Multi-branch modules: {len(rows):,}"
    return _folded(summary, _table(["module", "gates", "kept"], rows, text_columns=3)) if rows else ""


def _fixed(found: Findings) -> str:
    rows = []
    for fixed in found.fixed:
        nodes = next(iter(fixed.layers.values()))
        more = len(fixed.layers) - NAMES_PER_REASON
        names = ", ".join(map(_code, list(fixed.layers)[:NAMES_PER_REASON])) + (f" and {more:,} more" * (more > 0))
        channels = found.fixed_channels[next(iter(fixed.layers))]
        rows.append([names, channels, _code(f"{nodes[0]}: {fixed.why}" if nodes else fixed.why)])
    summary = f"Layers with fixed outputs: {len({name for fixed in found.fixed for name in fixed.layers}):,}"
    return _folded(summary, _table(["layers", "the first keeps", "held by"], rows, text_columns=3)) if rows else ""


def _table(
    header: Sequence[str], rows: Sequence[Sequence[str]], *, text_columns: int = 1, limit: int = SECTION_CHARACTERS
) -> str:
    rule = [":--" if column < text_columns else "--:" for column in range(len(header))]
    lines: list[str] = []
    for row in (header, rule, *rows):
        line = "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"
        if (limit := limit - len(line) - 1) < 0:
            return "\n".join([*lines, "", f"Rows left out to fit a comment: {len(rows) + 2 - len(lines):,}."])
        lines.append(line)
    return "\n".join(lines)


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{content}\n\n</details>"


def _code(text: str) -> str:
    text = printable(text)
    # Markdown strips one space from both ends, which lets a span begin or end with a backtick or a space.
    fence, space = _fence(text, 1), " " if text != text.strip("` ") or not text else ""
    return f"{fence}{space}{text}{space}{fence}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
