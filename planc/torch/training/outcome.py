"""What a run leaves: its files, and what it gained."""

import json
from dataclasses import dataclass
from pathlib import Path

from planc.base.files import StrPath, write_text
from planc.base.outputs import CHECKPOINT, HISTORY, MODEL, claim
from planc.base.text import printable
from planc.formats.agreement import Agreement
from planc.torch.training.checkpoints import Checkpoint, Record


@dataclass(frozen=True)
class Trained:
    """Only the first process has more than `model`."""

    model: Path
    history: list[Record]
    """The step, the mean loss and the scores of each validation."""
    step: int = 0
    """The step whose weights were written. 0 is the starting model."""
    before: Agreement | None = None
    after: Agreement | None = None
    """The drop of the starting model and of the written one: against the teacher, or else against the start."""

    @property
    def gain(self) -> float | None:
        """How much of the task's score was won: 0.02 is two points. None if that was not measured."""
        if self.before is None or self.after is None or self.before.drop is None or self.after.drop is None:
            return None
        return self.before.drop - self.after.drop

    def text(self) -> str:
        if not self.history:
            return ""
        record = next((record for record in self.history if record["step"] == self.step), {"step": self.step})
        figures = ", ".join(f"{name} {round(value, 4)}" for name, value in record.items())
        return "".join(f"{line}\n" for line in (f"{printable(str(self.model))}: {figures}", *self._verdict()))

    def _verdict(self) -> list[str]:
        before, after = self.before, self.after
        if before is None or after is None:
            return []
        samples = f"{after.samples:,} validation sample{'s' * (after.samples != 1)}"
        if not self.step:
            fix = "Train on more samples or for longer. If the recipe states a learning rate, try without it."
            return [f"Gained nothing: no step beat the starting model on {samples}, so its weights were written. {fix}"]
        if self.gain is None or before.drop is None or after.drop is None or after.interval is None:
            moved = f"went from {before.change or 0:.1%} to {after.change or 0:.1%} of the outputs' spread"
            return [f"The outputs are of no known kind. On {samples}, their distance from the teacher's {moved}."]
        low, high = (f"{100 * bound:z.1f}" for bound in after.interval)
        basis = "measured on" if after.basis == "labels" else "estimated without labels from"
        return [
            f"{'Gained' if self.gain >= 0 else 'Lost'} {abs(100 * self.gain):.1f} points ({after.task}), {basis}"
            f" {samples}: the drop went from {100 * before.drop:z.1f} to {100 * after.drop:z.1f} ({low} to {high})."
        ]


@dataclass(frozen=True)
class Outputs:
    model: Path
    checkpoint: Path
    history: Path

    @classmethod
    def claimed(cls, output: StrPath, *inputs: object) -> "Outputs":
        claim(model := Path(output), MODEL, *inputs)
        claim(checkpoint := model.with_suffix(".checkpoint.safetensors"), CHECKPOINT, *inputs)
        claim(history := model.with_suffix(".history.json"), HISTORY, *inputs)
        return cls(model, checkpoint, history)

    def earlier(self, restart: bool) -> Checkpoint | None:
        return None if restart or not self.checkpoint.exists() else Checkpoint.read(self.checkpoint)

    def write_history(self, trained: Trained) -> None:
        drops = {"before": trained.before, "after": trained.after}
        content = {"version": 1, "history": trained.history, "step": trained.step}
        content |= {key: agreement.model_dump(mode="json") for key, agreement in drops.items() if agreement}
        write_text(self.history, json.dumps(content, indent=1) + "\n")
