"""Raw detector heads, decoded by the user's function."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.graph.model import Graph
from planc.measure.accuracy import are_shares
from planc.measure.detection.outputs import BoxFormat, Layout
from planc.measure.user_code import get_function_name, guard_user_code

MAX_CLASS_INDEX = 2**20
USAGE = (
    "It takes the list of one image's outputs, as InferenceSession.run returns them, and returns three arrays: "
    "boxes [n, 4] as left, top, right and bottom in input pixels, scores [n] from 0 to 1, and class indices [n]."
)


@dataclass(frozen=True, kw_only=True)
class DecodedFormat(BoxFormat):
    function: Callable[..., Any]
    ranks: Mapping[str, int | None] = field(compare=False)
    """For each output that `function` takes, its rank with the batch axis, or None if that is unknown."""

    def read_rows(self, outputs: Mapping[str, Array]) -> tuple[Array, Array, Array]:
        place = f"the function {get_function_name(self.function)} of --decode"
        # Copies, since the function may work in place.
        arrays = [
            np.array(outputs[name], ndmin=outputs[name].ndim + 1 if rank is None else rank)
            for name, rank in self.ranks.items()
        ]
        with guard_user_code(place, "failed", USAGE), np.errstate(over="ignore", invalid="ignore"):
            boxes, scores, labels = (np.asarray(array, np.float32) for array in self.function(arrays))
        scores, labels = scores.reshape(-1), labels.reshape(-1)
        if len(labels) != len(scores) or boxes.size != 4 * len(scores) or (boxes.size and boxes.shape[-1] != 4):
            cause = f"returned boxes of shape {list(boxes.shape)}, {len(scores)} scores and {len(labels)} classes"
            raise InputError(place, cause, USAGE)
        # A ruined model may overflow the function's exponentials.
        is_valid = np.isfinite(boxes := boxes.reshape(-1, 4)).all(axis=1) & np.isfinite(scores)
        if not np.all((labels >= 0) & (labels <= MAX_CLASS_INDEX) & (labels == labels.round())):
            raise InputError(place, "returned classes that are not indices", USAGE)
        return boxes[is_valid], labels[is_valid], scores[is_valid]


def create_decoded_format(
    function: Callable[..., Any], ranks: Mapping[str, int | None], names: Sequence[str], outputs: Mapping[str, Array]
) -> DecodedFormat:
    """Return the format for `function`, which is tried on the original's `outputs` for one image.

    `names` are the outputs that count as decoded. If `function` fails with the batch axis, it gets none.
    """
    ranks = {name: ranks.get(name) for name in outputs}
    form = DecodedFormat(Layout.DECODED, tuple(names), centres=False, function=function, ranks=ranks)
    try:
        return _check_scores(form, outputs)
    except InputError:
        with suppress(InputError):
            return _check_scores(replace(form, ranks=dict.fromkeys(outputs, 0)), outputs)
        raise


def get_output_ranks(graph: Graph) -> dict[str, int | None]:
    return {value.name: len(value.type.tensor_type.shape.dim) or None for value in graph.proto.graph.output}


def _check_scores(form: DecodedFormat, outputs: Mapping[str, Array]) -> DecodedFormat:
    if not are_shares(scores := form.read_rows(outputs)[2]):
        cause = f"returned scores from {scores.min():.3g} to {scores.max():.3g}"
        raise InputError(f"the function {get_function_name(form.function)} of --decode", cause, USAGE)
    return form
