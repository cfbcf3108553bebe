"""What the techniques have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from planc.graph.model import Graph

COSTS = ("latency", "flops", "params")
MIN_SAVING = 0.03
"""Two measurements of one model's latency differ by about this fraction, so a smaller saving is not pursued."""
MIN_LAYER_WORK = 0.01
"""A block or kernel with a smaller fraction of the work is not worth a probe."""

Probe = Callable[[str, Graph, int], float]
"""From a name, a modified graph and the index of its first changed node to the proxy loss."""
ProbeFactory = Callable[[int], Probe]
"""Takes the expected number of probes, which sets their sample count."""


@dataclass(frozen=True)
class Option:
    """One setting of one technique. Costs are ratios to those without it."""

    key: str = ""
    """Identifies the setting across runs. Empty for the option that cuts nothing."""
    setting: Any = field(default=None, compare=False)
    """What `CandidateBuilder` turns into the fields of the lock."""
    proxy_loss: float = field(default=0, compare=False)
    latency: float = field(default=1, compare=False)
    flops: float = field(default=1, compare=False)
    params: float = field(default=1, compare=False)
