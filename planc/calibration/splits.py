"""The calibration, validation, test and training splits of a run. No group of related samples spans two of them."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from planc.base.arrays import Array
from planc.base.notes import note
from planc.data.dataset import Dataset
from planc.data.duplicates import find_group_leaders
from planc.formats.plan import Plan

MAX_SAMPLES = 128_000
CORE_SIZE = 4096
"""The split fractions apply to this many groups. Further groups extend the test split, and then the training split."""
MAX_CORE_TEST_GROUPS = 1000
MAX_TEST_SAMPLES = 20_000
MIN_VALIDATION_QUERIES, MAX_VALIDATION_QUERY_SAMPLES = 16, 1024
"""Queries are kept whole, so the validation split may exceed its usual size to hold this many."""


@dataclass(frozen=True)
class SplitConfig:
    test_fraction: float
    validation_fraction: float
    max_validation_samples: int
    extra_test_fraction: float = 1.0
    """The fraction of the groups beyond CORE_SIZE that go to the test split."""


REFIT_CONFIG = SplitConfig(test_fraction=1 / 4, validation_fraction=1 / 8, max_validation_samples=16)
"""The only choice is whether a refit helps, which a few samples show."""
SEARCH_CONFIG = SplitConfig(test_fraction=2 / 5, validation_fraction=1 / 5, max_validation_samples=192)
"""Acceptance uses an upper confidence bound, so each test sample allows a faster model."""
DISTILLATION_CONFIG = SplitConfig(
    test_fraction=0.3, validation_fraction=0.125, max_validation_samples=512, extra_test_fraction=0.25
)
"""Gradient steps need most of the samples, and a validation split that shows overfitting."""


@dataclass(frozen=True)
class DataSplits:
    """Groups are in random order, so any prefix of a split is a fair sample of its groups.

    In `test`, the samples of a group are contiguous. In the others, groups take turns, unless they are queries.
    """

    calibration: Dataset
    validation: Dataset
    test: Dataset
    full_training: Dataset | None = None

    @property
    def training(self) -> Dataset:
        """The samples for gradient steps: those of all groups that are in neither `validation` nor `test`."""
        return self.calibration if self.full_training is None else self.full_training


def split_dataset(whole: Dataset, plan: Plan) -> DataSplits:
    """The result depends on `plan` and the samples alone, so a lock's weights are fitted to the same samples again."""
    dataset, positions = _limit_samples(whole, _draw_positions(whole))
    dataset = dataset.group_duplicates()
    groups = _list_groups(dataset, positions)
    if len(groups) < len(dataset):
        note(f"Related samples stay in one split: {len(dataset):,} samples, {len(groups):,} independent group(s).")
    if not plan.learns_from_samples:
        test = _select_samples(dataset, groups[:MAX_CORE_TEST_GROUPS], CORE_SIZE, contiguous=True)
        return DataSplits(dataset.spread(CORE_SIZE), dataset.subset([]), test)
    config, core_count = _select_config(plan), min(len(groups), CORE_SIZE)
    test_count = min(ceil(config.test_fraction * core_count), MAX_CORE_TEST_GROUPS, core_count - 1)
    validation_count = min(
        ceil(config.validation_fraction * core_count), config.max_validation_samples, core_count - test_count - 1
    )
    validation_size = config.max_validation_samples
    if dataset.query_ids is not None:
        query_size = sum(map(len, groups[test_count : test_count + MIN_VALIDATION_QUERIES]))
        validation_size = max(validation_size, min(query_size, MAX_VALIDATION_QUERY_SAMPLES))
        validation_count = _count_fitting_groups(groups[test_count : test_count + validation_count], validation_size)
    test_groups, extra_groups = groups[:test_count], groups[core_count:]
    extra_candidates = extra_groups[: int(config.extra_test_fraction * len(extra_groups))]
    extra_count = max(_count_fitting_groups(test_groups + extra_candidates, MAX_TEST_SAMPLES) - test_count, 0)
    calibration_groups = groups[test_count + validation_count : core_count]
    return DataSplits(
        _select_samples(dataset, calibration_groups, CORE_SIZE),
        _select_samples(dataset, groups[test_count : test_count + validation_count], validation_size),
        _select_samples(dataset, test_groups + extra_groups[:extra_count], MAX_TEST_SAMPLES, contiguous=True),
        _select_samples(dataset, calibration_groups + extra_groups[extra_count:], MAX_SAMPLES),
    )


def _select_config(plan: Plan) -> SplitConfig:
    if plan.recover == "distill":
        return DISTILLATION_CONFIG
    return REFIT_CONFIG if plan.means == {"channels"} and not plan.fastest else SEARCH_CONFIG


def _draw_positions(dataset: Dataset) -> Array:
    """Return each sample's position in a fixed random order that starts with `dataset.spread(CORE_SIZE)`."""
    # RandomState, unlike Generator, promises the same stream in every release of numpy.
    generator, core = np.random.RandomState(0), dataset.draw_indices(CORE_SIZE)
    others = np.setdiff1d(np.arange(len(dataset)), core)
    return np.argsort(np.concatenate([generator.permutation(core), generator.permutation(others)]))


def _limit_samples(dataset: Dataset, positions: Array) -> tuple[Dataset, Array]:
    if len(dataset) <= MAX_SAMPLES:
        return dataset, positions
    note(f"Using {MAX_SAMPLES:,} of the {len(dataset):,} samples, which is the limit.")
    keys = positions if dataset.query_ids is None else positions[find_group_leaders(dataset.query_ids)]
    indices = np.sort(np.argsort(keys, kind="stable")[:MAX_SAMPLES])
    return dataset.subset(indices), positions[indices]


def _list_groups(dataset: Dataset, positions: Array) -> list[Array]:
    """Return the sample indices of each group. A group takes the position of its first sample, whatever its size."""
    keys = positions if dataset.group_ids is None else positions[find_group_leaders(dataset.group_ids)]
    query_ids = np.zeros(len(dataset)) if dataset.query_ids is None else dataset.query_ids
    order = np.lexsort((positions, query_ids, keys))
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _count_fitting_groups(groups: list[Array], max_samples: int) -> int:
    """Return how many leading groups hold at most `max_samples` samples in all, and at least one if there are any."""
    sample_counts = np.cumsum([len(group) for group in groups])
    return min(max(int(np.searchsorted(sample_counts, max_samples, side="right")), 1), len(groups))


def _select_samples(dataset: Dataset, groups: list[Array], max_samples: int, *, contiguous: bool = False) -> Dataset:
    """Return at most `max_samples` samples of `groups`: whole queries, or else equally many from each group."""
    if not groups:
        return dataset.subset([])
    if dataset.query_ids is not None:
        return dataset.subset(np.concatenate(groups[: _count_fitting_groups(groups, max_samples)])[:max_samples])
    sizes = np.array([len(group) for group in groups])
    rank_in_group = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
    selected = np.argsort(rank_in_group, kind="stable")[:max_samples]
    return dataset.subset(np.concatenate(groups)[np.sort(selected) if contiguous else selected])
