"""Where to merge, and how much, so that a given share of the work is left."""

from collections.abc import Iterator

import numpy as np

from planc.graph.trace import Traced
from planc.measure.counts import count
from planc.passes.tokens.stream import Stream

EARLY, USUAL, LATE = 0.19, 0.3, 0.5
"""How far through the attention layers the first merge comes. Late merges lose least, but can save only so much."""
SCHEDULES = (
    (0.88, LATE),
    (0.78, LATE),
    (0.72, USUAL),
    (0.68, LATE),
    (0.63, USUAL),
    (0.56, USUAL),
    (0.54, EARLY),
    (0.49, USUAL),
    (0.46, EARLY),
    (0.43, USUAL),
    (0.4, EARLY),
    (0.35, EARLY),
)
"""The share of the MACs that is left, and where merging starts."""
SPARED, MAX_MERGES = 2, 4
"""No merge follows the last few attention layers. Each costs time, so there are few, and never two in a row."""
SHARES = np.arange(95, 14, -1) / 100
"""Those tried for the tokens that stay in each merge."""


def schedules(traced: Traced, stream: Stream) -> Iterator[dict[str, float]]:
    """For each, the layers before which tokens merge, with the share that stays. The mildest comes first."""
    rows = count(traced).rows
    macs, total = {row.node: row.macs for row in rows}, sum(row.macs for row in rows)
    by_token = np.array([sum(macs.get(layer.node, 0) for layer in span.layers) for span in stream.spans])
    by_pair = np.array([sum(macs.get(node, 0) for node in span.nodes) for span in stream.spans]) - by_token
    found = []
    for goal, start in SCHEDULES if stream.depth else ():
        places = _places(stream, start)
        left = SHARES[:, None] ** np.searchsorted(places, np.arange(len(stream.spans)), side="right")
        saved = (1 - left) @ by_token + (1 - left**2) @ by_pair
        for share in SHARES[saved >= (1 - goal) * total][:1].tolist():
            if (kept := {stream.spans[at].layers[0].name: share for at in places}) not in found:
                found.append(kept)
                yield kept


def _places(stream: Stream, start: float) -> list[int]:
    """For each attention that a merge follows, the next span that has a layer."""
    attending = [at for at, span in enumerate(stream.spans) if span.attention]
    layered = [at for at, span in enumerate(stream.spans) if span.layers]
    first, stop = int(start * (len(attending) - 1)), max(len(attending) - SPARED, 1)
    chosen = attending[first : stop : max(2, len(attending) // 6)][:MAX_MERGES]
    return [layered[index] for index in np.searchsorted(layered, chosen, side="right") if index < len(layered)]
