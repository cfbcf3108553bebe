"""Scoring a model on the samples that it does not train on."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from planc.base.arrays import Array
from planc.formats.agreement import Agreement
from planc.formats.agreement import Task as Kind
from planc.measure.agreement import Reference
from planc.measure.agreement.classes import Classification
from planc.measure.agreement.reference import Run
from planc.torch.training.checkpoints import Record
from planc.torch.training.objective import Objective
from planc.torch.training.task import Original
from planc.training.tensors import as_arrays, predict


@dataclass(frozen=True)
class Score:
    figures: Record
    agreement: Agreement | None = None
    """Against the teacher, or without one against the start."""

    @property
    def rank(self) -> tuple[float, float]:
        """The lower, the better. Outputs of no known kind have no drop, and go by their loss."""
        return self.figures.get("drop", 0.0), self.figures["validation_loss"]

    def beats(self, other: "Score") -> bool:
        """Estimates within a standard error of each other go by the loss, which measures the same more finely."""
        (drop, loss), (other_drop, other_loss) = self.rank, other.rank
        is_estimate = self.agreement is not None and self.agreement.basis == "estimated"
        noise = self.agreement.standard_error if self.agreement and is_estimate else 0.0
        return loss < other_loss if abs(drop - other_drop) <= noise else drop < other_drop

    def improves_on(self, start: "Score") -> bool:
        """On a few samples a harmed model may be lucky, so a gain within the noise must also show in the loss."""
        (drop, loss), (first_drop, first_loss) = self.rank, start.rank
        noise = self.agreement.interval[1] - drop if self.agreement and self.agreement.interval else math.inf
        return math.isfinite(loss) and ((drop <= first_drop and loss < first_loss) or drop + noise < first_drop)


def answers(
    original: Original, runs: Iterable[Run], outputs: Sequence[int], kind: Kind | None, labels: Array | None = None
) -> Reference:
    """What the original makes of some samples, at the outputs in these places."""
    names = [original.module.output_names[at] for at in outputs]
    chosen = ((feeds, [found[at] for at in outputs]) for feeds, found in runs)
    reference = Reference.of(original.graph, chosen, names=names, task=kind, labelled=labels is not None)
    first = reference.task_metrics[0] if reference.task_metrics else None
    return (
        replace(reference, labels=labels)
        if isinstance(first, Classification) and first.output == names[0]
        else reference
    )


def as_run(original: Original, inputs: list[Tensor], outputs: list[Tensor]) -> Run:
    return dict(zip(original.module.input_names, as_arrays(inputs), strict=True)), as_arrays(outputs)


class Validator:
    """With an `original`, the drop against it is measured too."""

    def __init__(
        self, objective: Objective, device: torch.device, original: Original | None = None, kind: Kind | None = None
    ) -> None:
        self._objective, self._task, self._device = objective, objective.task, device
        # Without a teacher, only the output that has labels is meant to get better.
        pairs = objective.teacher_loss.pairs if objective.teacher_loss else [(0, 0)]
        self._compared, taught = zip(*pairs, strict=True)
        self._reference: Reference | None = None
        self._original_marks: list[Any] = []
        if original is not None:
            self._reference = answers(
                original, self._runs(original, taught[0]), taught, kind, self._task.validation_labels
            )

    def _runs(self, original: Original, labelled: int) -> Iterator[Run]:
        for number, (inputs, _) in enumerate(self._task.validation_batches()):
            outputs = original.outputs(inputs)
            self._original_marks += self._task.marks(outputs[labelled], number)
            yield as_run(original, inputs, outputs)

    @torch.no_grad()
    def score(self, model: nn.Module) -> Score:
        reference, compared, marks, total, seen = self._reference, [], [], 0.0, 0
        for number, batch in enumerate(self._task.validation_batches()):
            outputs, count = predict(model.eval(), batch[0], self._device), len(batch[0][0])
            marks += self._task.marks(outputs[0], number)
            if reference is not None:
                compared += reference.compare(seen, as_arrays([outputs[at] for at in self._compared]), count)
                total += count * float(self._objective(outputs, batch))
            seen += count
        figures = self._task.figures(marks) if marks else {}
        if reference is None:
            return Score(figures)
        agreement = self._task.agreement(self._original_marks, marks) or reference.agreement(compared)
        figures |= {"validation_loss": total / seen} | ({} if agreement.drop is None else {"drop": agreement.drop})
        return Score(figures, agreement)
