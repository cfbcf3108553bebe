"""Every tuned constant of the chain, with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ChainConfig:
    stage_fraction: float = 1 / 8
    """The fraction of the chain's time that a new stage trains for. About four stages reach the limit."""
    first_round_steps: int = 1500
    """Ends a new stage of a small model early. Each further round takes up to three times the steps so far."""
    first_ratio: float = 0.5
    """Of the cost without training. Milder stages would spend the time on the slowest students."""
    ratio_range: tuple[float, float] = (0.45, 0.75)
    """Of a later stage's cost to that of the stage before it. Each cut takes time, so few deep ones do best."""
    max_ratio: float = 0.93
    """A stage that saves less is within the noise of a latency measurement."""
    safe_risk: float = 0.8
    """A candidate with this fraction of the allowed proxy loss is likely to pass the test."""
    cost_exponent: float = 1.5
    """After equal training, the proxy loss grows about as the cost to the minus this power."""
    time_exponent: float = 0.35
    """And it falls about as the training time to the minus this power."""
    challenger_discount: float = 0.25
    """Training recovers far more of what a block or a resolution loses than its probe shows."""
    race_fraction: float = 0.15
    """Of a stage's time, for each of two rival proposals."""
    max_relu_ratio: float = 0.92
    """ReLU must save this much of the latency to be worth its loss."""
    max_int8_fraction: float = 0.3
    """If full int8 takes more of the allowed proxy loss, float layers are worth probing."""
    rounding_fraction: float = 0.12
    """Of a round's time, for training through the int8 rounding after it."""
    min_rounding_steps: int = 40
    """Fewer steps through the rounding do not make up for their warm-up."""
    max_test_fraction: float = 0.15
    """Of the chain's time, for the acceptance tests at its end."""
    min_loss_ratio: float = 1.15
    """A candidate is tested only if the next faster one has this many times its risk."""


CONFIG = ChainConfig()
