"""What the user is told about outputs whose task is not certain."""

import json

from planc.base.errors import InputError
from planc.measure.agreement.inference.selection import DECODE_ADVICE
from planc.measure.agreement.reference import Reference


def get_output_tasks(reference: Reference) -> dict[str, list[str | None]]:
    """Return the possible tasks of each scored output. None stands for the relative error."""
    tasks: dict[str, list[str | None]] = {}
    for metric in reference.task_metrics:
        tasks.setdefault(metric.output, []).append(metric.task)
    return tasks


def check_task_is_resolved(reference: Reference, place: str) -> None:
    """Raise `InputError` if the possible tasks of an output are too far apart for one limit. `place` is the plan."""
    if not reference.unresolved_outputs:
        return
    name, tasks = reference.unresolved_outputs[0], get_output_tasks(reference)
    # Each line also resolves the other outputs, so that it does not lead to this error again.
    others = {other: tasks[other][0] for other in reference.unresolved_outputs[1:]}
    lines = [_format_task_line({name: task} | others, len(tasks)) for task in tasks[name]]
    cause = f"is needed, since nothing in the model or the samples says what the output {name!r} means"
    check = f" Correct the task of {', '.join(map(repr, others))} too." if others else ""
    if _takes_images(reference) and "classification" not in tasks[name]:
        check += f" {DECODE_ADVICE}"
    raise InputError(f"{place}: task", cause, f"Add the line that applies to the plan: {' or '.join(lines)}.{check}")


def describe_uncertain_outputs(reference: Reference) -> list[str]:
    """Return a sentence for the outputs that have several possible tasks, and one for those that have none."""
    tasks, sentences = get_output_tasks(reference), []
    if ambiguous := {name: possible for name, possible in tasks.items() if len(possible) > 1}:
        choices = "; ".join(
            f"{name!r} as {' and as '.join(task or 'plain values' for task in possible)}"
            for name, possible in ambiguous.items()
        )
        line = _format_task_line({name: possible[0] for name, possible in ambiguous.items()}, len(tasks))
        sentences.append(
            f"The task is not certain, so the limit holds for {choices}. Stating it may buy speed: {line}."
        )
    if unknown := [name for name, possible in tasks.items() if possible == [None]]:
        sentence = f"The limit holds for the relative error of {', '.join(map(repr, unknown))}."
        if len(unknown) < len(tasks):
            line = _format_task_line(dict.fromkeys(unknown, "ignore"), len(tasks))
            sentences.append(f"{sentence} Outputs that you do not use can be left out: {line}.")
        else:
            takes_images = _takes_images(reference)
            sentences.append(
                f"{sentence} {DECODE_ADVICE if takes_images else 'For a score of your own, pass --metric.'}"
            )
    return sentences


def _takes_images(reference: Reference) -> bool:
    return len(reference.records[0].size.shape or ()) == 3


def _format_task_line(tasks: dict[str, str | None], output_count: int) -> str:
    return f'"task": {json.dumps(next(iter(tasks.values())) if output_count == 1 else tasks, ensure_ascii=False)}'
