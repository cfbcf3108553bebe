"""Which parts of a data set are for training, for validation and for testing."""

import re
from collections.abc import Collection
from pathlib import Path, PurePath
from typing import Literal

from planc.base.errors import InputError, nearest
from planc.data.folders import TABLE_SUFFIXES, entries, holds_images, plain
from planc.formats.recipe import Data

Purpose = Literal["train", "validation", "test"]
SPELLINGS: dict[str, Purpose] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
FILE_SUFFIXES = (".npz", ".txt", *TABLE_SUFFIXES)
_FILLER = r"(?:data|set|split|images?|imgs?|labels|seg|[\d\W_])*"
_SPLIT_NAME = re.compile(f"{_FILLER}({'|'.join(SPELLINGS)}){_FILLER}")


class UnclearFoldersError(InputError):
    """Folders may not be classes. They are, if the model has classes of their names."""


def purpose(name: str) -> Purpose | None:
    """What a name such as "val", "training_set" or "train2017" says that a split is for."""
    found = _SPLIT_NAME.fullmatch(_stem(name).lower())
    return SPELLINGS[found[1]] if found else None


def find_splits(folder: Path, classes: Collection[str] = (), named: Collection[str] = ()) -> dict[str, Path]:
    """The folders, arrays and tables that are a folder's splits, by name. Empty if it is one set of samples.

    `classes` are the model's, and `named` are splits that the user stated.
    """
    if not folder.is_dir():
        return {}
    listed = entries(folder)
    folders = [entry for entry in listed if entry.is_dir()]
    arrays = [entry for entry in listed if entry.suffix.lower() == ".npz" and entry.is_file()]
    taken = {None, *(purpose(entry.name) for entry in (*folders, *arrays))}
    tables = [entry for entry in listed if entry.suffix.lower() in TABLE_SUFFIXES and purpose(entry.name) not in taken]
    if not (named or any(purpose(file.name) for file in (*arrays, *tables)) or _are_splits(folders, classes, folder)):
        return {}
    return {entry.name: entry for entry in (*folders, *arrays, *tables)}


def find_split(wanted: str, splits: Collection[str], place: object) -> str:
    """The split of this name, in any letter case or usual spelling."""
    found = _only([split for split in splits if wanted in (split, _stem(split))], place)
    found = found or _only([split for split in splits if _stem(split).lower() == wanted.lower()], place)
    if found is None and wanted.lower() in SPELLINGS:
        found = split_for(SPELLINGS[wanted.lower()], splits, place)
    if found is None:
        raise InputError(place, f"has no split {wanted!r}", nearest(wanted, splits))
    return found


def choose_splits(data: Data, splits: Collection[str], place: object) -> tuple[str | None, str | None]:
    """The training split (None: the whole data set) and the validation split (None: there is none)."""
    train = find_split(data.train, splits, place) if data.train else split_for("train", splits, place)
    if train is None and (held_out := next(filter(purpose, sorted(splits)), None)):
        fix = 'Name the split to train on: "data": {"train": NAME}.'
        raise InputError(place, f"has a split {held_out!r}, but none called 'train'", fix)
    if data.validation is None:
        return train, split_for("validation", [split for split in splits if split != train], place)
    return train, find_split(data.validation, splits, place) if data.validation else None


def split_for(wanted: Purpose, splits: Collection[str], place: object) -> str | None:
    """A plain name comes before one such as "train2017"."""
    serving = [split for split in splits if purpose(split) == wanted]
    return _only([split for split in serving if _stem(split).lower() in SPELLINGS] or serving, place)


def is_same_place(stated: PurePath, image: Path, root: Path) -> bool:
    """Whether a path in a list can mean an image of its file name. The list may have been written elsewhere.

    Below `root` the folders must be the same. Above it they may differ, but not as one split from another.
    """
    depth = len(image.parts) - len(root.parts) - 1
    folders = [plain(part).lower() for part in stated.parts[:-1] if part != ".."]
    actual = [plain(part).lower() for part in image.absolute().parts[:-1]]
    return all(
        ours == theirs or (level >= depth and len({purpose(ours), purpose(theirs)} - {None}) < 2)
        for level, (ours, theirs) in enumerate(zip(reversed(folders), reversed(actual), strict=False))
    )


def _only(splits: list[str], place: object) -> str | None:
    if len(splits) > 1:
        cause = f"has more than one split for the same purpose: {', '.join(map(repr, sorted(splits)))}"
        raise InputError(place, cause, "Name the one that you mean, or rename the others.")
    return next(iter(splits), None)


def _stem(name: str) -> str:
    return PurePath(name).stem if name.lower().endswith(FILE_SUFFIXES) else name


def _are_splits(folders: list[Path], classes: Collection[str], place: Path) -> bool:
    """Folders may also be classes, and one of those may be called "train"."""
    split_like = [folder for folder in folders if purpose(folder.name)]
    others = [folder for folder in folders if not purpose(folder.name)]
    if not split_like or all(folder.name in classes for folder in folders):
        return False
    if not others or len({purpose(folder.name) for folder in split_like}) > 1:
        return True
    # A split is divided into classes or has a table of them. A class holds its images itself.
    if any(entry.suffix.lower() in TABLE_SUFFIXES for entry in entries(split_like[0])):
        return True
    if len(parts := _folder_names(split_like[0])) < 2:
        return False
    theirs = [_folder_names(other) for other in others if holds_images(other)]
    if theirs and all(names and parts.isdisjoint(names) for names in theirs):
        fix = (
            'If it is a split, pass it with --data, or name it in the recipe: "data": {"train": NAME}. Else rename it.'
        )
        raise UnclearFoldersError(place, f"it is unclear whether {split_like[0].name!r} is a split or a class", fix)
    return True


def _folder_names(folder: Path) -> set[str]:
    return {entry.name for entry in entries(folder) if entry.is_dir()}
