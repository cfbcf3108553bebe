"""Keeping the best model that a fine-tuning has seen, the start included."""

from torch import Tensor, nn

from planc.torch.training.validation import Score


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in model.state_dict().items()}


class Selection:
    """Sparse training `keeps_last`: it gives up score for empty channels, so its best step would be its first."""

    def __init__(self, model: nn.Module, start: Score, keeps_last: bool) -> None:
        self._model, self._keeps_last = model, keeps_last
        self.start, self.best, self.step = start, start, 0
        self._weights = {} if keeps_last else snapshot(model)

    def offer(self, step: int, score: Score) -> None:
        """`score` is that of the model as it now is."""
        if self._keeps_last:
            self.best, self.step = score, step
        elif score.improves_on(self.start) and score.beats(self.best):
            self.best, self.step, self._weights = score, step, snapshot(self._model)

    def stored(self) -> tuple[int, dict[str, Tensor]]:
        """What a checkpoint must keep. The start is in the model's own file."""
        return self.step, self._weights if self.step else {}

    def restore(self) -> None:
        if self._weights:
            self._model.load_state_dict(self._weights)
