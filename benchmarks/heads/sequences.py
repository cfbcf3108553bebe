"""Heads on tokens and on signals."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.heads.problem import LOSSES, Problem, compute_cross_entropy, compute_f1

VOCABULARY_SIZE, LENGTH, WIDTH = 40, 16, 24
SYMBOL_COUNT = 8


class Encoder(nn.Module):
    """Gives [samples, positions, `output_width`]."""

    def __init__(self, embedding: nn.Module, output_width: int) -> None:
        super().__init__()
        self.embedding, self.mixer = embedding, nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.head = nn.Linear(WIDTH, output_width)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.mixer(self.embedding(inputs).transpose(1, 2)).relu().transpose(1, 2))


def create_problems() -> Iterator[Problem]:
    yield from map(create_tagger, LOSSES)
    yield from map(create_span_head, LOSSES[:3])
    yield create_language_model()
    yield from (create_recognizer(has_softmax=has_softmax) for has_softmax in (False, True))
    yield create_waveform_denoiser()


def create_tagger(loss: str) -> Problem:
    scores = 4 * torch.randn(VOCABULARY_SIZE, 4) + torch.tensor([5.0, 0, 0, 0])

    def draw(count: int) -> tuple[Tensor, Tensor]:
        tokens = torch.randint(VOCABULARY_SIZE, (count, LENGTH))
        logits = (
            scores[tokens] + 0.5 * (scores - scores.mean(0))[tokens.roll(1, 1)] * (torch.arange(LENGTH) > 0)[:, None]
        )
        return tokens, torch.distributions.Categorical(logits=logits).sample()

    def compute_score(logits: Tensor, tags: Tensor) -> Tensor:
        return torch.stack([compute_f1(logits.argmax(2) == tag, tags == tag) for tag in (1, 2, 3)]).mean()

    network = Encoder(nn.Embedding(VOCABULARY_SIZE, WIDTH), 4)
    compute_loss = lambda logits, tags: compute_cross_entropy(loss, logits.transpose(1, 2), tags)  # noqa: E731
    return Problem("tokens", f"tags, {loss}", ("logits",), network, draw, compute_loss, compute_score, sample_count=100)


def create_span_head(loss: str) -> Problem:
    scores = 3 * torch.randn(VOCABULARY_SIZE)

    def draw(count: int) -> tuple[Tensor, Tensor]:
        """The answer has three tokens, around one that is drawn by its score."""
        tokens = torch.randint(VOCABULARY_SIZE, (count, LENGTH))
        starts = torch.distributions.Categorical(logits=scores[tokens[:, 1:-1]]).sample()
        return tokens, torch.stack([starts, starts + 2], 1)

    def compute_score(logits: Tensor, spans: Tensor) -> Tensor:
        pairs = logits[:, :, None, 0] + logits[:, None, :, 1] + torch.ones(LENGTH, LENGTH).triu().log()
        best = pairs.flatten(1).argmax(1)
        starts, ends = best // LENGTH, best % LENGTH
        shared = (torch.minimum(ends, spans[:, 1]) - torch.maximum(starts, spans[:, 0]) + 1).clamp(min=0)
        return (2 * shared / (ends - starts + 4)).mean()

    network, names = Encoder(nn.Embedding(VOCABULARY_SIZE, WIDTH), 2), ("start_logits", "end_logits")
    compute_loss = partial(compute_cross_entropy, loss)
    return Problem("span", loss, names, network, draw, compute_loss, compute_score, lambda logits: logits.unbind(2))


def create_language_model() -> Problem:
    transitions = 3 * torch.randn(VOCABULARY_SIZE, VOCABULARY_SIZE)

    def draw(count: int) -> tuple[Tensor, Tensor]:
        tokens = [torch.randint(VOCABULARY_SIZE, (count,))]
        while len(tokens) < LENGTH:
            tokens.append(torch.distributions.Categorical(logits=transitions[tokens[-1]]).sample())
        return (torch.stack(tokens, 1),) * 2

    def compute_loss(logits: Tensor, tokens: Tensor) -> Tensor:
        return functional.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:])

    network = nn.Sequential(nn.Embedding(VOCABULARY_SIZE, WIDTH), nn.Tanh(), nn.Linear(WIDTH, VOCABULARY_SIZE))
    compute_score = lambda logits, tokens: torch.exp(-compute_loss(logits, tokens))  # noqa: E731
    return Problem("tokens", "next token", ("logits",), network, draw, compute_loss, compute_score, sample_count=100)


def create_recognizer(*, has_softmax: bool) -> Problem:
    patterns = torch.randn(SYMBOL_COUNT, WIDTH) * (torch.arange(SYMBOL_COUNT) > 0)[:, None]

    def draw(count: int) -> tuple[Tensor, Tensor]:
        strings, paths = torch.randint(1, SYMBOL_COUNT, (count, 4)), torch.zeros(count, LENGTH, dtype=torch.long)
        paths[:, 1::4] = strings
        return patterns[paths] + 0.8 * torch.randn(count, LENGTH, WIDTH), strings

    def compute_loss(logits: Tensor, strings: Tensor) -> Tensor:
        lengths = [LENGTH] * len(strings), [4] * len(strings)
        return functional.ctc_loss(logits.log_softmax(2).transpose(0, 1), strings, *lengths)

    def compute_score(logits: Tensor, strings: Tensor) -> Tensor:
        decoded = ([symbol for symbol in path.unique_consecutive().tolist() if symbol] for path in logits.argmax(2))
        return torch.tensor(
            [float(found == true) for found, true in zip(decoded, strings.tolist(), strict=True)]
        ).mean()

    network, postprocess = Encoder(nn.Identity(), SYMBOL_COUNT), nn.Softmax(2) if has_softmax else nn.Identity()
    variant = "probabilities" if has_softmax else "logits"
    return Problem("ctc", variant, (variant,), network, draw, compute_loss, compute_score, postprocess, 100, 400, 32)


def create_waveform_denoiser() -> Problem:
    def draw(count: int) -> tuple[Tensor, Tensor]:
        clean = 0.5 * torch.sin(0.3 * torch.rand(count, 1, 1) * torch.arange(128) + 6 * torch.rand(count, 1, 1))
        return clean + 0.1 * torch.randn_like(clean), clean

    network = nn.Sequential(nn.Conv1d(1, 8, 7, padding=3), nn.ReLU(), nn.Conv1d(8, 1, 7, padding=3), nn.Tanh())
    compute_score = lambda found, clean: 1 - (found - clean).square().mean() / clean.var()  # noqa: E731
    return Problem(
        "regression", "waveform", ("audio",), network, draw, functional.mse_loss, compute_score, batch_size=16
    )
