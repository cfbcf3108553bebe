"""`planc train` and `planc finetune`."""

from planc.torch.training.outcome import Trained
from planc.torch.training.runs import finetune, train

__all__ = ["Trained", "finetune", "train"]
