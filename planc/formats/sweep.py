"""The sweep file: a grid of plans, and how to score them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from planc.formats.data import Preprocess, Preset
from planc.formats.documents import Document

Name = Annotated[str, Field(min_length=1)]
Seeds = Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1)]
Grid = dict[Name, Annotated[list[Any], Field(min_length=1)]]
Metric = Literal["accuracy", "macro_f1"]


class Splits(Document):
    path: Name | None = None
    """A folder with a subfolder or an .npz for each split, relative to the sweep file. `--data` replaces it."""
    train: Name = "train"
    """Feeds the criteria, the refit and the fine-tuning."""
    validation: Name = "validation"
    """Chooses the winners."""
    test: Name = "test"
    """Is reported, and chooses nothing."""
    samples: Annotated[int, Field(ge=1)] | None = None
    """Score on at most this many samples of a split, spread over the classes."""
    preprocess: Preset | Preprocess | None = None
    """Required for images. It holds for the plans and the recipe too."""


class Contender(Document):
    """A policy outside the grid, which competes at one of its levels."""

    name: Name
    level: float | Name | None = None
    """The value of the level field that it is compared at, such as a GPR of equal FLOPs."""
    plan: dict[str, Any]
    """A whole plan. The sweep's own `plan` is not applied to it."""
    seeds: Seeds | None = None
    """Default: the sweep's seeds."""


class Roles(Document):
    """Which plan fields the three analyses compare."""

    level: Name | None = None
    """Default: whatever the grid varies of how much is cut: a ratio, a GPR, a budget's limits or `max_drop`."""
    method: Name = "criterion"
    distribution: Name = "allocation.pd"


class Sweep(Document):
    schema_: Annotated[str | None, Field(alias="$schema")] = None
    version: Literal[1]
    description: str = ""
    model: Name | None = None
    """The classifier to prune, relative to the sweep file. `--model` replaces it."""
    data: Splits = Splits()
    recipe: Name | dict[str, Any] | None = None
    """The fine-tuning recipe, or its path from the sweep file. Without one, no PyTorch is needed."""
    distill: bool = False
    """Fine-tune with the unpruned model as the teacher."""
    plan: dict[str, Any] = Field(default_factory=dict)
    """The plan fields that all trials of the grid share."""
    grid: Grid | Annotated[list[Grid], Field(min_length=1)]
    """Dotted plan fields, each with the values to try. Every combination is a policy. A list joins several grids."""
    seeds: Seeds = Field(default=[0])
    """Each policy runs once for each seed, which drives its criterion and its fine-tuning. A grid may list "seed"."""
    contenders: list[Contender] = Field(default_factory=list)
    metric: Metric = "accuracy"
    """Macro F1 suits unbalanced data."""
    compare: Roles = Roles()
