"""Labels as the model's class indices. A label that could mean another output is refused, and never guessed at."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError, nearest
from planc.data.dataset import Dataset
from planc.data.folders import plain
from planc.data.splits import UnclearFoldersError

FEWEST_HITS = 5
LUCK_DEVIATIONS = 4
"""A numbering fits only if it beats guessing by this many standard deviations."""
CLEAR_GAIN = 0.1
"""Another numbering must fit this much better than the stated one, since models do confuse classes."""
CLEAR_MAJORITY = 0.75
CONFIRMED = 0.5
"""Answers bear labels out once they have come half of the way from guessing to being always right."""
BY_INDEX = "Label each sample with the index of its output, counted from 0."


def class_indices(
    dataset: Dataset, count: int, names: Sequence[str] = (), answers: Array | None = None, *, confirm: bool = False
) -> Array:
    """Each sample's label as an index into the model's `count` scores, or an error that says why that is unknown.

    `names` are the model's classes, if it states them. `answers` are its best class for each sample: with them, labels
    that clearly fit another numbering are refused. `confirm` also refuses those that the answers do not bear out.
    """
    if isinstance(dataset.label_fault, UnclearFoldersError) and names and set(names) >= set(dataset.class_names):
        dataset = replace(dataset, label_fault=None)
    labels, names = dataset.require_labels(), names if len(names) == count else ()
    found = _by_name(dataset, labels, names) if dataset.class_names else _by_numeral(labels, names)
    if found is not None:
        labels = found
    else:
        _check_count(dataset, labels, count)
        if answers is not None:
            _check_numbering(dataset, labels, answers)
    if confirm and (answers is None or _fit(labels, answers) < CONFIRMED):
        right = "" if answers is None else f": it agrees with {np.mean(labels == answers):.0%} of them"
        raise InputError(dataset.place, f"the model does not bear the labels out{right}", BY_INDEX)
    return labels


def _by_name(dataset: Dataset, labels: Array, names: Sequence[str]) -> Array | None:
    """None if the model's names are of another kind altogether, as "tench" is beside a folder "n01440764"."""
    exact, loose = defaultdict(list), defaultdict(list)
    for index, name in enumerate(names):
        exact[name].append(index)
        loose[_loosely(name)].append(index)
    matches = [exact[name] or loose[_loosely(name)] for name in dataset.class_names]
    if not any(matches):
        return None
    for label in np.unique(labels):
        if len(matches[label]) != 1:
            name = dataset.class_names[label]
            if matches[label]:
                raise InputError(dataset.place, f"has the class {name!r}, which the model has more than once", BY_INDEX)
            raise InputError(dataset.place, f"has the unknown class {name!r}", nearest(name, names))
    return np.array([found[0] if found else -1 for found in matches])[labels]


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", plain(name).casefold())


def _by_numeral(labels: Array, names: Sequence[str]) -> Array | None:
    """A model that was trained on folders "1" to "12" has those names, in an order of its own."""
    if not all(name.isdecimal() for name in names):
        return None
    indices = {int(name): index for index, name in enumerate(names)}
    is_plain = list(indices) == list(range(len(names)))
    return (
        None if is_plain or not indices.keys() >= set(labels.tolist()) else np.array([indices[one] for one in labels])
    )


def _check_count(dataset: Dataset, labels: Array, count: int) -> None:
    if dataset.class_names and len(dataset.class_names) != count:
        cause = f"names {len(dataset.class_names)} classes, but the model scores {count}"
        raise InputError(dataset.place, cause, "Name every class, in folders that may be empty, or use class indices.")
    if labels.max() < count:
        return
    cause = f"has the label {labels.max()}, but the model scores only {count} classes"
    if labels.min() > 0 and labels.max() == count:
        cause += ": the classes seem to be numbered from 1"
    raise InputError(dataset.name(int(labels.argmax())), cause, f"Use labels from 0 to {count - 1}.")


def _check_numbering(dataset: Dataset, labels: Array, answers: Array) -> None:
    if not dataset.class_names and labels.min() > 0 and _fits_better(labels - 1, labels, answers):
        raise InputError(dataset.place, "its classes are numbered from 1, as the model's answers show", BY_INDEX)
    if _fits_better(labels + 1, labels, answers):
        cause = "the model's answers are one higher than the labels, so its first output is another class"
        raise InputError(dataset.place, cause, BY_INDEX)
    if _is_renumbered(labels, answers):
        cause = "its labels count only the classes that it holds: the model's answers rise with them, but are higher"
        raise InputError(dataset.place, cause, BY_INDEX)
    # A model that has lost its skill draws many labels to one answer. Only another order moves them one to one.
    pairs = Counter(zip(labels.tolist(), answers.tolist(), strict=True))
    labelled, answered = Counter(labels.tolist()), Counter(answers.tolist())
    moved = {
        label: answer
        for (label, answer), hits in pairs.items()
        if label != answer and hits > 1 and hits >= CLEAR_MAJORITY * max(labelled[label], answered[answer])
    }
    if len(moved) > 1 and _fits_better(
        np.array([moved.get(label, label) for label in labels.tolist()]), labels, answers
    ):
        label, answer = min(moved.items())
        name = repr(dataset.class_names[label]) if dataset.class_names else f"the label {label}"
        cause = f"the model has its classes in another order: it answers {answer} for {name}"
        raise InputError(dataset.place, cause, f'{BY_INDEX} Or list the classes in the model\'s metadata "names".')


def _is_renumbered(labels: Array, answers: Array) -> bool:
    """Whether some of the classes were numbered anew, in their order. This needs only one sample of each."""
    if not 0 < labels.max() <= len(np.unique(labels)) or np.mean(answers > labels) < CLEAR_MAJORITY:
        return False
    ranks = np.unique(answers, return_inverse=True)[1]
    least = max(CONFIRMED, LUCK_DEVIATIONS / np.sqrt(len(labels)))
    return bool(ranks.any() and np.corrcoef(labels, ranks)[0, 1] >= least)


def _fits_better(other: Array, labels: Array, answers: Array) -> bool:
    hits, chance = int((other == answers).sum()), _chance(other, answers)
    by_luck = len(labels) * chance + LUCK_DEVIATIONS * np.sqrt(len(labels) * chance * (1 - chance))
    return bool(hits >= max(FEWEST_HITS, by_luck)) and _fit(other, answers) > max(_fit(labels, answers), 0) + CLEAR_GAIN


def _fit(labels: Array, answers: Array) -> float:
    """Cohen's kappa: 0 for guessing, and 1 for being always right."""
    right, chance = float(np.mean(labels == answers)), _chance(labels, answers)
    return (right - chance) / (1 - chance) if chance < 1 else 1.0


def _chance(labels: Array, answers: Array) -> float:
    """How often the answers would be right if they were shuffled."""
    size = int(max(labels.max(), answers.max())) + 1
    return float(np.bincount(labels, minlength=size) @ np.bincount(answers, minlength=size)) / len(labels) ** 2
