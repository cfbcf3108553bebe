"""The models of a run side by side, and the one to deploy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from planc.base.text import printable, quantity, table
from planc.formats.agreement import Agreement
from planc.formats.documents import read_document
from planc.formats.lock import Lock, lock_path
from planc.measure.detection.metrics import Judged, map50, map_agreement
from planc.measure.timing import Timing


@dataclass(frozen=True)
class Candidate:
    model: Path
    params: int
    milliseconds: float
    speedup: float
    """Against the fused baseline, timed in turns with it."""
    map50: float
    agreement: Agreement
    """Against the fused baseline, on the labels of the validation images."""

    @classmethod
    def of(cls, model: Path, timing: Timing, baseline: Sequence[Judged], own: Sequence[Judged]) -> "Candidate":
        params = read_document(Lock, lock_path(model)).after.params
        return cls(model, params, timing.median_ms, 1 / timing.share, map50(own), map_agreement(baseline, own))


@dataclass(frozen=True)
class Slimmed:
    model: Path
    """The file to deploy: a copy of `chosen`."""
    chosen: Candidate
    candidates: Sequence[Candidate]
    """The fused baseline comes first."""

    def text(self) -> str:
        rows = [
            [
                each.model.name,
                quantity(each.params),
                f"{each.milliseconds:.3g}",
                f"{each.speedup:.2f}",
                f"{each.map50:.1%}",
            ]
            for each in self.candidates
        ]
        chosen = self.chosen
        lines = [table(["Model", "Parameters", "ms", "Times faster", "mAP@0.5"], rows)]
        wrote = f"Wrote {printable(str(self.model))}, a copy of {chosen.model.name}"
        if chosen is self.candidates[0]:
            lines.append(f"{wrote}: nothing was both faster and within --max-drop. Train for longer, or allow more.")
        else:
            lines.append(f"{wrote}: {chosen.speedup:.2f} times as fast as the baseline.")
            lines.append(f"{chosen.agreement.text()} These images also chose it: confirm on others with planc eval.")
        return "\n".join(lines)
