"""Every tuned constant of the search, with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SearchConfig:
    probe_flops: float = 5e11
    """The work that the probes of one technique may take. It sets their sample count, within `probe_samples`."""
    probe_samples: tuple[int, int] = (12, 96)
    """Below the first, probes are ranked by noise. Above the second, their ranking no longer changes."""
    min_suffix_flops: float = 2e8
    """A smaller model is probed whole, since opening a second session costs more than its stored activations save."""
    validation_flops: float = 8e11
    """The work of validating one trial, on at least `validation_samples`."""
    validation_samples: int = 48
    test_flops: float = 2e13
    """The work of testing one candidate, on at least `first_acceptance` samples where there are that many."""
    first_rejection: int = 64
    """The test looks at this many samples, and then at twice as many each time, until the result is decided."""
    first_acceptance: int = 1000
    """No earlier look accepts: rare classes and lost neighbours show only on many samples."""
    samples_per_drop: float = 3
    """Divided by `max_drop`: the test samples on which a candidate that loses half of it typically passes."""
    steady_milliseconds: float = 20
    """A faster model varies between sessions, and is timed in three."""
    hopeless_factor: float = 3
    """Probes of deeper cuts stop at this multiple of the largest proxy loss of interest."""
    negligible_fraction: float = 0.3
    """If full int8 takes less of the allowed proxy loss, float layers cannot buy enough to be worth probing."""
    build_flops: float = 1e10
    """Divided by the cost of calibrating on one sample, this is how many structures are refitted."""
    build_counts: tuple[int, int] = (1, 8)
    trials_per_goal: int = 3
    """Each trial corrects the surrogate, and few corrections reach the goal."""
    loss_fractions: tuple[float, ...] = (0.15, 0.27, 0.45, 0.7, 0.9, 1.1, 1.35, 1.7, 2.2, 3, 4.5)
    """The goals of `fastest`, as fractions of the proxy loss that is expected to just pass the test. That expectation
    is noisy, so they reach far to both sides. A model that is slow to refit skips the first two."""
    int8_fraction: float = 0.75
    """int8 alone heads the sequence if it is within this fraction. Were it to fail, nothing else could be confirmed."""
    scout_fraction: float = 3
    """Near the limit, too few validation samples are lost to tell the drop. One trial this far past it loses enough."""
    frontier_drops: tuple[float, ...] = (0.003, 0.007, 0.012, 0.02, 0.03, 0.045, 0.07, 0.1, 0.14, 0.19, 0.25)
    max_frontier_drop: float = 0.3


CONFIG = SearchConfig()
