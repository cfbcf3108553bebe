"""LSTM, GRU and RNN, one step at a time. PyTorch's own order their gates otherwise, and have no peepholes."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from planc.training.bridge.operators.table import OPERATORS, operator

Activations = Sequence[Callable[[Tensor], Tensor]]
Cell = Callable[..., tuple[Tensor, ...]]
"""From what a step's input adds to the gates, the recurrent weights and bias, and the states, to the next states."""


def _lstm(
    fed: Tensor, weight: Tensor, bias: Tensor, peepholes: Tensor | None, acts: Activations, hidden: Tensor, cell: Tensor
) -> tuple[Tensor, Tensor]:
    enter, leave, forget, new = (fed + hidden @ weight.T + bias).chunk(4, -1)
    to_enter, to_leave, to_forget = (0, 0, 0) if peepholes is None else peepholes.chunk(3)
    cell = acts[0](forget + to_forget * cell) * cell + acts[0](enter + to_enter * cell) * acts[1](new)
    return acts[0](leave + to_leave * cell) * acts[2](cell), cell


def _gru(
    linear_first: int, fed: Tensor, weight: Tensor, bias: Tensor, _: None, acts: Activations, hidden: Tensor
) -> tuple[Tensor]:
    (update, reset, new), (own_update, own_reset, own_new) = fed.chunk(3, -1), (hidden @ weight.T + bias).chunk(3, -1)
    update, reset = acts[0](update + own_update), acts[0](reset + own_reset)
    recalled = reset * own_new if linear_first else (reset * hidden) @ weight.chunk(3)[2].T + bias.chunk(3)[2]
    return ((1 - update) * acts[1](new + recalled) + update * hidden,)


def _rnn(fed: Tensor, weight: Tensor, bias: Tensor, _: None, acts: Activations, hidden: Tensor) -> tuple[Tensor]:
    return (acts[0](fed + hidden @ weight.T + bias),)


def _recur(
    kind: str,
    x: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[bytes] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    if input_forget or layout:
        raise NotImplementedError("input_forget and layout are not translated")
    cells: dict[str, Cell] = {"LSTM": _lstm, "GRU": partial(_gru, linear_before_reset), "RNN": _rnn}
    usual = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}[kind]
    acts = [OPERATORS[name].function for name in [each.decode() for each in activations] or usual * 2]
    zeros, results = x.new_zeros(x.shape[1], recurrent.shape[2]), []
    for way in range(len(weight)):
        input_bias, own_bias = (x.new_zeros(2 * weight.shape[1]) if bias is None else bias[way]).chunk(2)
        given = (hidden, memory) if kind == "LSTM" else (hidden,)
        states = [zeros if state is None else state[way] for state in given]
        constants = recurrent[way], own_bias, None if peepholes is None else peepholes[way], acts[way * len(usual) :]
        fed, outputs = (x @ weight[way].T + input_bias).unbind(), [zeros] * len(x)
        for time in range(len(x))[:: -1 if way or direction == "reverse" else 1]:
            running = torch.ones_like(zeros, dtype=torch.bool) if lengths is None else (time < lengths)[:, None]
            stepped = cells[kind](fed[time], *constants, *states)
            states = [torch.where(running, new, old) for new, old in zip(stepped, states, strict=True)]
            outputs[time] = states[0] * running
        results.append((torch.stack(outputs), *states))
    sequences, *last_states = zip(*results, strict=True)
    return torch.stack(sequences, 1), *map(torch.stack, last_states)


for _kind in ("LSTM", "GRU", "RNN"):
    operator(_kind)(partial(_recur, _kind))
