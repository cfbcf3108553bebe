"""A sweep file with everything that it names, opened and checked before any trial starts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from planc.base.errors import InputError
from planc.base.files import StrPath, is_directory
from planc.base.output_folder import LISTING, adopt, claim_folder
from planc.data.dataset import open_dataset
from planc.data.folders import TABLE_SUFFIXES
from planc.data.listing import list_images
from planc.data.splits import find_split, find_splits
from planc.formats.data import DataSpec
from planc.formats.documents import parse_document, read_document
from planc.formats.plan import Budget, Plan, Timed
from planc.formats.recipe import Recipe, load_recipe
from planc.formats.sweep import Sweep
from planc.graph.load import load
from planc.sweep.grid import Point
from planc.sweep.jobs import Asset
from planc.sweep.names import REPORTS, unlisted_reports

SweepLike = Mapping[str, Any] | StrPath
SEEDED_CRITERIA = ("random", "senpis_faster", "senpis")
DATA_FREE_CRITERIA = ("magnitude", "weight", "l1", "random")


def model_asset(path: Path) -> Asset:
    return Asset.of(path, load(path).files)


@dataclass(frozen=True)
class Inputs:
    sweep: Sweep
    place: str
    folder: Path
    """Where the sweep's relative paths start."""
    model_path: Path
    data_path: Path

    @classmethod
    def open(cls, source: SweepLike, model: StrPath | None, data: StrPath | None) -> "Inputs":
        if isinstance(source, Mapping):
            sweep, place, folder = parse_document(Sweep, dict(source), "the sweep"), "the sweep", Path()
        else:
            sweep, place, folder = read_document(Sweep, source), str(source), Path(source).parent

        def chosen(name: str, given: StrPath | None, stated: str | None) -> Path:
            if not (given or stated):
                raise InputError(place, f"names no {name}", f"Pass --{name}, or add its path to the sweep.")
            return Path(given or folder / str(stated)).absolute()

        return cls(sweep, place, folder, chosen("model", model, sweep.model), chosen("data", data, sweep.data.path))

    def check(self, points: Iterable[Point]) -> None:
        """A slip in the last plan should not show hours into the sweep."""
        for profile in {self.profile(self.plan(point)) for point in points}:
            if profile:
                Asset.of(profile, [profile])
        _ = self.recipe, self.model, self.splits

    def output_folder(self, output: StrPath | None) -> Path:
        if output is None and not Path(self.place).is_file():
            raise InputError(self.place, "has no file to put its results beside", "Pass an output folder.")
        folder = Path(output or Path(self.place).with_suffix(".results"))
        if any(folder.resolve().is_relative_to(split.path.resolve()) for split in self.splits.values()):
            raise InputError(folder, "lies inside a split of the data", "Choose another output folder.")
        if folder.exists() and not (folder / "steps").is_dir() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(folder, "is neither empty nor the folder of an earlier sweep", "Choose a new folder.")
        if not (folder / LISTING).exists() and (folder / "trials.csv").is_file() and (folder / "steps").is_dir():
            adopt(folder, unlisted_reports(folder))
        claim_folder(folder, REPORTS, self.model_path, self.place)
        return folder

    @cached_property
    def model(self) -> Asset:
        return model_asset(self.model_path)

    @cached_property
    def splits(self) -> dict[str, Asset]:
        if not is_directory(self.data_path):
            raise InputError(
                self.data_path, "is not a folder", "Pass the folder that holds train, validation and test."
            )
        names = {role: getattr(self.sweep.data, role) for role in ("validation", "test", "train")}
        # A table's images can lie anywhere, so such a split could not be sent to another machine.
        found = find_splits(self.data_path, named=names.values())
        entries = {name: path for name, path in found.items() if path.suffix.lower() not in TABLE_SUFFIXES}
        inputs, spec = load(self.model_path).graph.inputs, DataSpec(preprocess=self.sweep.data.preprocess)
        splits: dict[str, Asset] = {}
        for role, name in names.items():
            path = entries[find_split(name, entries, self.data_path)]
            if role != "train":
                open_dataset(spec, inputs, path).require_labels()
            asset = _split_asset(path)
            for other in (other for other in splits if splits[other].digest == asset.digest):
                fix = "Hold out separate samples: a winner that is chosen on the test split looks better than it is."
                raise InputError(path, f"the {role} split is the same as the {other} split", fix)
            splits[role] = asset
        return splits

    @property
    def preprocess(self) -> dict[str, Any]:
        return self.sweep.data.model_dump(mode="json", include={"preprocess"}, exclude_defaults=True)

    @cached_property
    def recipe(self) -> dict[str, Any] | None:
        stated = self.sweep.recipe
        if stated is None:
            if self.sweep.distill:
                raise InputError(self.place, '"distill" has no effect without a recipe', 'Add "recipe".')
            return None
        import_module("planc.torch")  # Says what to install.
        place = f"{self.place}: recipe"
        recipe = load_recipe(self.folder / stated) if isinstance(stated, str) else parse_document(Recipe, stated, place)
        if recipe.task not in ("classification", None) or recipe.model or recipe.weights:
            raise InputError(place, "does not fine-tune a classifier", 'Use "task": "classification" without "model".')
        content = recipe.model_dump(mode="json", exclude_defaults=True, exclude={"schema_", "description"})
        return content | {"task": "classification", "data": self._with_preprocess(content.get("data", {}), place)}

    def plan(self, point: Point) -> dict[str, Any]:
        """The whole plan of a trial, in one spelling and without what cannot matter, so that equal work is shared."""
        place = f"{self.place}: the plan of {point.label!r}"
        plan = parse_document(Plan, point.plan, place)
        budget = plan.allocation if isinstance(plan.allocation, Timed) else None
        if budget and not budget.profile and (not isinstance(budget, Budget) or budget.max_latency):
            raise InputError(place, "would measure latency while other trials run", "Name a file from planc profile.")
        content = plan.model_dump(mode="json", exclude_defaults=True, exclude={"schema_", "description", "data"})
        if plan.criterion in SEEDED_CRITERIA:
            content["seed"] = point.seed
        if isinstance(budget, Budget):  # The sweep scores every trial itself, and may yet fine-tune it.
            content.setdefault("max_drop", 1)
        measures = budget or plan.max_drop is not None or plan.use is not None
        if measures or plan.criterion not in DATA_FREE_CRITERIA or plan.recover != "none":
            content["data"] = self._with_preprocess(point.plan.get("data") or {}, place)
        return content

    def profile(self, plan: Mapping[str, Any]) -> Path | None:
        stated = plan.get("allocation", {}).get("profile")
        return (self.folder / stated).absolute() if stated else None

    def _with_preprocess(self, data: Mapping[str, Any], place: str) -> dict[str, Any]:
        content = {**self.preprocess, **{key: value for key, value in data.items() if key != "path"}}
        if content.get("preprocess") != self.preprocess.get("preprocess"):
            raise InputError(
                place, "states other preprocessing than the sweep", 'State it in the sweep\'s "data" only.'
            )
        return content


def _split_asset(path: Path) -> Asset:
    if not path.is_dir():
        return Asset.of(path, [path])
    tables = [entry for entry in sorted(path.iterdir()) if entry.suffix.lower() in TABLE_SUFFIXES]
    # An empty class folder renumbers the classes after it.
    return Asset.of(path, [*list_images(path).files, *tables, *sorted(path.glob("*/"))])
