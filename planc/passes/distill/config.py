"""Every tuned constant of the training, with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingConfig:
    default_seconds: float = 20 * 60
    """Without --time-limit."""
    checkpoint_seconds: float = 30
    learning_rate: float = 0.05
    """Muon's peak rate, relative to each filter's magnitude, so that one value suits all layers without BatchNorm."""
    matrix_rate_factor: float = 0.25
    """For a model without convolutions. At the full rate, the first steps tripled a transformer's loss."""
    rounding_rate: float = 0.01
    """For a quantized model, which starts close to its best."""
    vector_gain: float = 0.2
    """Biases and scales then move by the same fraction as filters."""
    rate_backoff: float = 4
    """Divides the learning rate after a round that did not lower the validation loss."""
    min_rate_factor: float = 0.05
    """Training ends after three such rounds."""
    feature_weight: float = 1
    """Of the loss on inner features, at the start of a round. It falls to 0, since only the outputs count."""
    batch_pixels: int = 400_000
    batch_tokens: int = 512
    max_batch_size: int = 32
    """In smaller batches the optimizer dominates the time. Larger ones leave too few steps."""
    teacher_time_fraction: float = 0.25
    """Beyond this, batches are replayed with their stored targets. That lost nothing against always fresh ones."""
    replay_bytes: int = 1 << 30
    max_feature_shift: float = 0.3
    """How far an augmentation may move the teacher's mean features, as a fraction of their variance over samples."""
    validation_flops: float = 4e11
    """The work of validating one round, on at least `validation_samples`."""
    validation_samples: int = 64
    calibration_elements: int = 4_000_000
    """The input values that a stage of a chain is ranked and refitted on, in at least `min_calibration_samples`."""
    min_calibration_samples: int = 24
    float_time_fraction: float = 0.8
    """The rest of the time is for quantizing, and for training through the rounding."""
    first_round_steps: int = 100
    first_round_fraction: float = 0.1
    """The first round ends at either. It shows whether the learning rate suits the model."""
    round_growth: float = 4
    """Each round takes this many times the steps so far, so the last one has most of the time."""
    min_round_fraction: float = 0.1
    """A round that is shorter, against the training so far, cannot make up for its warm-up."""
    min_improvement: float = 1.05
    """A round that divides the validation loss by less shows convergence or overfitting."""


CONFIG = TrainingConfig()
