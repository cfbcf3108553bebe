"""What a model lost against its original: the lock's `agreement`."""

from typing import Annotated, Literal

from pydantic import Field

from planc.formats.documents import Document

Task = Literal[
    "classification",
    "multilabel",
    "detection",
    "segmentation",
    "ctc",
    "tokens",
    "embedding",
    "regression",
    "ranking",
    "span",
    "keypoints",
]
TaskSpec = Task | dict[str, Task | Literal["ignore"]]
Score = Literal["top1", "macro_recall", "macro_f1", "map50", "map50-95", "ndcg", "mrr", "r2", "ssim", "snr"]
Basis = Literal["labels", "estimated", "metric"]
Pair = Annotated[list[float], Field(min_length=2, max_length=2)]

TASK_SCORES: dict[Task, tuple[Score, ...]] = {
    "classification": ("top1", "macro_recall", "macro_f1"),
    "detection": ("map50", "map50-95"),
    "ranking": ("ndcg", "mrr"),
    "regression": ("r2", "ssim", "snr"),
}
"""The values of `score` for each task that has several."""
RELATIVE_TASKS: tuple[Task, ...] = ("multilabel", "detection", "segmentation", "tokens")
"""Without labels, only the fraction of their score that is lost can be estimated."""


class ScoreDrop(Document):
    """The loss of one score of one output."""

    task: Task | None
    """Null for an output of no known kind, and under the user's own metric."""
    drop: float | None
    """0.02 is two points, or 2% of a score whose loss is relative. Null if the outputs hold nothing to lose."""
    interval: Pair | None
    """The 95% confidence interval of the drop. It has no width under a metric that takes no indices."""
    standard_error: Annotated[float, Field(ge=0)] = 0.0
    """The sampling error of `drop`."""
    basis: Basis = "estimated"
    """Measured on labels, estimated from the original's own answers, or given by the user's metric."""
    score: str | None = None
    """The name of the score that `drop` is taken from."""
    output: str | None = None
    """The name of the output, if several are scored."""
    scores: Pair | None = None
    """The original's and the result's score, where those were measured."""
    perplexity: Pair | None = None
    """The original's and the result's, for a model that predicts the next token."""
    changed_rate: Annotated[float, Field(ge=0, le=1)] | None = None
    """The fraction of the original's answers that changed."""
    detail: str | None = None
    """A further figure, such as the class that loses the most recall, or the PSNR."""

    @property
    def unit(self) -> Literal["points", "percent", "metric"]:
        """Absolute points of the score, a percentage of the score, or the unit of the user's metric."""
        if self.basis == "metric":
            return "metric"
        is_relative = self.task in RELATIVE_TASKS and (self.basis == "estimated" or self.perplexity)
        return "percent" if is_relative or self.task is None else "points"

    def format_drop(self, value: float | None = None, *, with_unit: bool = True) -> str:
        """Format `value`, by default `drop`, in the unit of this drop: "1.2 points", "1.2%" or "0.012"."""
        value = self.drop if value is None else value
        if value is None:
            return "not measured"
        if self.unit == "metric":
            return f"{value:z.4g}"
        suffix = "%" if self.unit == "percent" else " points"
        return f"{100 * value:z.1f}{suffix if with_unit else ''}"

    def _describe(self) -> str:
        low, high = (self.format_drop(bound, with_unit=False) for bound in self.interval or (0, 0))
        score = "by your metric" if self.basis == "metric" else f"of {self.score}" if self.task else self.score
        output = f" in {self.output!r}" if self.output else ""
        return f"{self.format_drop()} {score}{output} (95% interval {low} to {high})"


class Agreement(ScoreDrop):
    """The loss of the result against the model that came in. Of several outputs, it describes the worst."""

    samples: Annotated[int, Field(ge=0)]
    groups: Annotated[int, Field(ge=0)] | None = None
    """The number of independent groups of samples, if some samples are related."""
    change: Annotated[float, Field(ge=0)] | None = None
    """How far the outputs moved, as a fraction of how far the original's differ between samples."""
    cosine: float | None = None
    """The mean cosine between the outputs, or between a detector's scores. It can be near 1 for a ruined model."""
    others: list[ScoreDrop] = Field(default=[])
    """The other scores that `max_drop` limits: further outputs, possible tasks, macro recall and input sizes."""
    failure: str | None = None
    """Why the result is unusable whatever its score. The drop is then 1."""

    @property
    def worst(self) -> ScoreDrop:
        """The largest drop among this one and `others`: the one to compare with `max_drop`."""
        return max([self, *self.others], key=lambda entry: entry.drop or 0)

    def text(self) -> str:
        """The verdict, in one line."""
        if self.failure:
            return f"Drop: total, since {self.failure}."
        if self.drop is None or self.interval is None:
            return (
                "Accuracy was not measured: the original's outputs hold nothing that could be lost. "
                f"On {self._describe_samples()} they moved by {self.change or 0:.1%} of their spread. "
                "Pass other samples, or --metric."
            )
        if self.basis == "metric" and not self.samples:
            before, after = self.scores or (0, 0)
            return (
                f"Drop: {self.format_drop()} by your metric, from {before:.4g} to {after:.4g}. "
                "It is not held out, so it is optimistic if the metric also selected the model."
            )
        method = "estimated without labels from" if self.basis == "estimated" else "measured on"
        task = f" ({self.task})" if self.task else ""
        sentences = [f"Drop{task}: {self._describe()}, {method} {self._describe_samples()}{self._describe_scores()}"]
        if self.changed_rate is not None:
            sentences.append(f"Changed answers: {self.changed_rate:.1%}")
        if self.detail:
            sentences.append(self.detail)
        for other in self.others:
            task = f" ({other.task})" if other.task not in (None, self.task) else ""
            sentences += [f"Also{task}: {other._describe()}", *([other.detail] if other.detail else [])]
        return ". ".join(sentences) + "."

    def _describe_scores(self) -> str:
        if self.perplexity:
            return f": perplexity {self.perplexity[0]:.4g} to {self.perplexity[1]:.4g}"
        number_format = ".4g" if self.basis == "metric" else ".1%"
        return f": {self.scores[0]:{number_format}} to {self.scores[1]:{number_format}}" if self.scores else ""

    def _describe_samples(self) -> str:
        groups = f" in {self.groups:,} independent group{'s' * (self.groups != 1)}" if self.groups else ""
        return f"{self.samples:,} sample{'s' * (self.samples != 1)}{groups}"
