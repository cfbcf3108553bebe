"""Scores over classes, in the one form that losses take."""

import torch
from torch import Tensor

from planc.measure.agreement.scores import Scale

LEAST_PROBABILITY = 1e-20


def as_logits(scores: Tensor, scale: Scale) -> Tensor:
    """Classes lie on the last axis, and a single score is that of the second of two.

    Many exports end in a Softmax or a Sigmoid, and a second one would flatten the loss.
    """
    are_shares = scale is Scale.PROBABILITIES
    if scores.shape[-1] == 1:
        scores = torch.cat([1 - scores if are_shares else torch.zeros_like(scores), scores], -1)
    return (scores.clamp(min=0) + LEAST_PROBABILITY).log() if are_shares else scores
