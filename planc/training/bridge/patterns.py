"""Matching expression trees against the steps of a program.

| Pattern | Matches |
|---|---|
| `"x"` | Any tensor, and binds its name. Each occurrence of `"x"` matches the same tensor. |
| `"#x"` | A constant with one element, and binds its name |
| `0.5` | A constant with one element of that value |
| `("Mul", a, b)` | The output of such a step, whose first inputs match `a` and `b`. Add and Mul commute. |
| `[a, b]` | `a`, or else `b` |
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from planc.training.bridge.steps import Step

Pattern = str | float | tuple[Any, ...] | list[Any]


@dataclass(frozen=True)
class Match:
    names: Mapping[str, str]
    steps: tuple[Step, ...]
    """The root comes first."""

    def get_steps(self, op_type: str) -> list[Step]:
        return [step for step in self.steps if step.op_type == op_type]


class Matcher:
    def __init__(self, steps: Sequence[Step], outputs: Sequence[str], constants: Mapping[str, Tensor]) -> None:
        self.constants = constants
        self._outputs = set(outputs)
        self._producers = {step.outputs[0]: step for step in steps}
        self._consumers: dict[str, set[int]] = defaultdict(set)
        for step in steps:
            for name in step.inputs:
                self._consumers[name].add(id(step))

    def find_matches(self, pattern: Pattern, root: Step) -> Iterator[Match]:
        """Yield the matches that end in `root`, and whose intermediate results nothing else reads."""
        for match in self._match(pattern, root.outputs[0], Match({}, ())):
            members = set(map(id, match.steps))
            intermediates = [name for step in match.steps[1:] for name in step.outputs]
            if all(name not in self._outputs and self._consumers[name] <= members for name in intermediates):
                yield match

    def _match(self, pattern: Pattern, name: str, match: Match) -> Iterator[Match]:
        if isinstance(pattern, list):
            for alternative in pattern:
                yield from self._match(alternative, name, match)
        elif isinstance(pattern, tuple):
            step = self._producers.get(name)
            if step is not None and step.op_type == pattern[0] and len(step.inputs) >= len(pattern) - 1:
                match = replace(match, steps=(*match.steps, step))
                for inputs in (step.inputs, step.inputs[::-1]) if step.op_type in ("Add", "Mul") else (step.inputs,):
                    yield from self._match_all(pattern[1:], inputs, match)
        elif isinstance(pattern, str):
            is_allowed = self._is_scalar(name) if pattern.startswith("#") else bool(name)
            if is_allowed and match.names.get(pattern, name) == name:
                yield replace(match, names={**match.names, pattern: name})
        elif self._is_scalar(name) and math.isclose(self.constants[name].item(), pattern, rel_tol=1e-6):
            yield match

    def _match_all(self, patterns: Sequence[Pattern], names: Sequence[str], match: Match) -> Iterator[Match]:
        if not patterns:
            yield match
            return
        for partial_match in self._match(patterns[0], names[0], match):
            yield from self._match_all(patterns[1:], names[1:], partial_match)

    def _is_scalar(self, name: str) -> bool:
        return name in self.constants and self.constants[name].shape in ((), (1,))
