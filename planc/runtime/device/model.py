"""What the runtimes have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from planc.base.errors import LESS_MEMORY, InputError, is_out_of_memory

MAX_MESSAGE_LENGTH = 600


class RunError(InputError):
    """The runtime cannot load or run a model."""


class RuntimeModel(Protocol):
    """A model that a runtime has compiled."""

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        """Thread-safe. Raises `RunError` if the model fails."""


class TimeableModel(RuntimeModel, Protocol):
    runs_on_calling_thread: bool

    def create_timed_call(self, feeds: Mapping[str, Any]) -> Callable[[], object]:
        """Return a function that runs `feeds` once, with as little other work as the runtime permits."""


def create_run_error(runtime: str, verb: str, place: str, error: Exception) -> RunError:
    if is_out_of_memory(error):
        return RunError(place, f"{runtime} cannot {verb} it: memory ran out", LESS_MEMORY)
    cause = f"{runtime} cannot {verb} it: {' '.join(str(error).split())[:MAX_MESSAGE_LENGTH]}"
    return RunError(place, cause, "Check that it is a whole ONNX model and that the inputs fit it.")
