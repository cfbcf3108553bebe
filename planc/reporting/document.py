"""A report, and the formats that it is written in."""

import csv
import io
import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal

from planc.base.files import StrPath, write_text
from planc.base.outputs import REPORT, claim
from planc.base.text import spreadsheet_text, table, wrapped
from planc.reporting.content import Content, Figures, Scales

Format = Literal["table", "json", "csv", "markdown", "html"]
_SUFFIXES: dict[str, Format] = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html", ".htm": "html"}


@dataclass(frozen=True)
class Report(Content):
    def json(self) -> str:
        return json.dumps(self.to_json(), indent=2)

    def csv(self) -> str:
        """A row for each layer, and a last one for the total."""
        figures, scales = ([each.name for each in fields(kind)] for kind in (Figures, Scales))
        header = ["name", "op", *figures, *(f"baseline_{key}" for key in figures if self.baseline)]
        header += [*(f"bn_scale_{key}" for key in scales), *["fate"] * any(layer.fate for layer in self.layers)]
        header += [key for key in ("precision_reason", "rank") if any(getattr(layer, key) for layer in self.layers)]
        writer = csv.DictWriter(text := io.StringIO(), header, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for layer in (*self.layers, self.total):
            parts = {"": layer.figures, "baseline_": layer.baseline, "bn_scale_": layer.bn_scale}
            cells = {prefix + key: cell for prefix, part in parts.items() if part for key, cell in asdict(part).items()}
            names = {"name": spreadsheet_text(layer.name), "op": spreadsheet_text(layer.op), "fate": layer.fate}
            writer.writerow(cells | names | {"precision_reason": layer.precision_reason, "rank": layer.rank})
        return text.getvalue().removesuffix("\n")

    def text(self) -> str:
        tables = [table(*self.cells(), text_columns=2), table(*self.totals_cells())]
        if self.search:
            from planc.reporting.frontier import frontier_table

            tables.append(frontier_table(self.search, self.agreement))
        lines = [line for sentence in self.remarks() + self.verdict() for line in wrapped(sentence)]
        return "\n\n".join([*tables, "\n".join(lines)])

    def markdown(self) -> str:
        """GitHub's dialect, short enough for one comment on a pull request."""
        from planc.reporting.markdown import markdown

        return markdown(self)

    def html(self, *, measure: bool = True) -> str:
        """One page that works offline. With `measure`, the model is run to time its layers."""
        from planc.reporting.page import page

        return page(self, measure=measure)

    def render(self, format: Format = "table", *, measure: bool = True) -> str:
        writers = {"table": self.text, "json": self.json, "csv": self.csv, "markdown": self.markdown}
        return self.html(measure=measure) if format == "html" else writers[format]()

    def save(self, path: StrPath, format: Format | None = None, *, measure: bool = True) -> None:
        """Write the whole file or none of it, and only over an earlier report. The format defaults to the suffix's."""
        output = Path(path)
        format = format or _SUFFIXES.get(output.suffix.lower(), "table")
        claim(output, REPORT)
        write_text(output, self.render(format, measure=measure) + "\n")
