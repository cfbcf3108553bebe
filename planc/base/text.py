"""Text for terminals and spreadsheets, in which users' names stay plain text."""

import json
import textwrap
import unicodedata
from collections.abc import Sequence

TERMINAL_WIDTH = 80


def printable(text: str, *, keep_newlines: bool = False) -> str:
    """Spell out control characters, so that a name cannot drive the terminal.

    They are spelt as in JSON, which is how a plan takes them.
    """
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or (keep_newlines and char == "\n") else json.dumps(char)[1:-1] for char in text
    )


def spreadsheet_text(text: str) -> str:
    """Keep a CSV cell from being read as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "＝", "＋", "－", "＠")) else text


def display_width(text: str) -> int:
    """Terminal columns: two for a wide East Asian letter, none for a mark that sits on another letter."""
    if text.isascii():
        return len(text)
    spacing = (char for char in unicodedata.normalize("NFC", text) if unicodedata.category(char) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)


def wrapped(text: str, indent: str = "", hanging: str = "  ") -> list[str]:
    """The lines of a paragraph for a terminal. Names are not cut."""
    return textwrap.wrap(
        printable(text),
        TERMINAL_WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def quantity(count: float) -> str:
    """A count in three or four digits: 25.56M."""
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "K")):
        if abs(count) >= size:
            return f"{count / size:.2f}{suffix}"
    return f"{count:g}"


def share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def table(
    header: Sequence[str], rows: Sequence[Sequence[object]], *, text_columns: int = 1, width: int = TERMINAL_WIDTH
) -> str:
    """Aligned columns, text on the left and figures on the right.

    A first cell that would push its row past `width` takes a line of its own, so that names stay whole.
    """
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(display_width, column)) for column in zip(*cells, strict=True)]
    widths[0] = min(widths[0], max(width - sum(size + 2 for size in widths[1:]), display_width(header[0])))
    lines = []
    for row in cells:
        if display_width(row[0]) > widths[0]:
            lines.append(row[0])
            row[0] = ""
        gaps = (" " * (size - display_width(cell)) for cell, size in zip(row, widths, strict=True))
        padded = (row[column] + gap if column < text_columns else gap + row[column] for column, gap in enumerate(gaps))
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)
