"""Train small heads of every task, and compare planc's task and drop with the true ones."""

import argparse
import copy
import io
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain, combinations
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from benchmarks.heads import images, sequences, vectors
from benchmarks.heads.problem import OVERCONFIDENT_SAMPLE_COUNT, Problem
from benchmarks.jobs import markdown
from planc.graph.load import load
from planc.graph.model import Graph
from planc.measure.agreement import Reference
from planc.measure.agreement.inference.hints import TaskHints
from planc.measure.estimate import Estimate

NOISE_LEVELS, RUINOUS_NOISE = (0.04, 0.08, 0.15, 0.25, 0.4), 4.0
"""The noise that degrades a copy, as a fraction of each weight tensor's standard deviation."""
DRAW_COUNT, TRUTH_SAMPLE_FACTOR = 4, 30
MIN_SCORE_DIFFERENCE = 0.01
"""Two copies have a true order if their scores differ by this."""
SMALL_DROP = 0.1
CONFIDENCE = 0.9
OUTCOMES = ("its own task", "several, with its own", "needs `task`", "relative error", "a wrong task alone")


@dataclass(frozen=True)
class Copy:
    true_drop: float
    """A gain counts as 0."""
    drop: float
    """The mean over the draws."""
    estimates: list[Estimate]
    """One for each draw of samples."""


class Exported(nn.Module):
    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.network, self.postprocess = problem.network, problem.postprocess

    def forward(self, inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self.postprocess(self.network(inputs))


def train(problem: Problem) -> None:
    is_overconfident = "overconfident" in problem.variant
    step_count = problem.step_count * (1 + is_overconfident)
    small_count = OVERCONFIDENT_SAMPLE_COUNT * problem.batch_size // 64
    data = problem.draw(small_count if is_overconfident else problem.batch_size * step_count)
    optimizer = torch.optim.Adam(problem.network.parameters(), 0.01, fused=True)
    for step in range(step_count):
        start = step * problem.batch_size % len(data[0])
        inputs, *targets = (tensor[start : start + problem.batch_size] for tensor in data)
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / step_count)
        optimizer.zero_grad()
        problem.compute_loss(problem.network(inputs), *targets).backward()
        optimizer.step()


def export(problem: Problem, inputs: Tensor, *, is_named: bool) -> Graph:
    names = problem.names if is_named else [f"output{index}" for index in range(len(problem.names))]
    options = {"input_names": ["input" if inputs.is_floating_point() else "input_ids"], "output_names": list(names)}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Exported(problem), inputs[:1], buffer := io.BytesIO(), dynamo=False, **options)
    onnx.helper.set_model_props(model := onnx.load_from_string(buffer.getvalue()), dict(problem.metadata))
    return load(model).graph


def run_network(problem: Problem, network: nn.Module, inputs: Tensor) -> list[np.ndarray]:
    outputs = problem.postprocess(network(inputs))
    return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]


def classify_outcome(problem: Problem, graph: Graph, inputs: Tensor) -> str:
    """Return what a plan with a limit and no `task` gets on unlabelled samples, without --decode."""
    run = {graph.inputs[0].name: inputs[:32].numpy()}, run_network(problem, problem.network, inputs[:32])
    reference = Reference.create_empty(graph, [run], TaskHints(has_queries=problem.group_size > 1))
    tasks = {metric.task for metric in reference.task_metrics}
    if reference.unresolved_outputs:
        return OUTCOMES[2]
    if problem.task in tasks:
        return OUTCOMES[len(tasks) > 1]
    return OUTCOMES[3] if tasks == {None} else OUTCOMES[4]


def measure_copies(problem: Problem, graph: Graph, inputs: Tensor) -> list[Copy]:
    """Return the degraded copies, and then the ruined one. The truth comes from other samples than the estimates."""
    run = {graph.inputs[0].name: inputs.numpy()}, run_network(problem, problem.network, inputs)
    reference = Reference.of(graph, [run], task=problem.task, decode=problem.decode)
    if problem.group_size > 1:
        groups = np.arange(len(inputs)) // problem.group_size
        reference = replace(reference, group_ids=groups, query_ids=groups)
    test_inputs, *targets = problem.draw(TRUTH_SAMPLE_FACTOR * problem.sample_count)
    original_score, copies = float(problem.compute_score(problem.network(test_inputs), *targets)), []
    for level in (*(problem.noise_scale * level for level in NOISE_LEVELS), RUINOUS_NOISE):
        network = copy.deepcopy(problem.network)
        for weight in (parameter for parameter in network.parameters() if parameter.ndim > 1):
            weight += level * weight.std() * torch.randn_like(weight)
        comparisons = reference.compare(0, run_network(problem, network, inputs), len(inputs))
        assessments = [
            reference.subset(rows).assess(comparisons[rows[0] : rows[-1] + 1])
            for rows in np.split(np.arange(len(inputs)), DRAW_COUNT)
        ]
        true_drop = max(original_score - float(problem.compute_score(network(test_inputs), *targets)), 0)
        true_drop /= original_score if assessments[0].agreement.unit == "percent" else 1
        estimates = [assessment.estimates[0] for assessment in assessments]
        copies.append(Copy(true_drop, float(np.mean([estimate.drop for estimate in estimates])), estimates))
    return copies


def summarize_task(task: str, heads: list[list[Copy]]) -> list[object]:
    pairs = [
        (first.true_drop - second.true_drop) * (first.drop - second.drop) > 0
        for copies in heads
        for first, second in combinations(copies[:-1], 2)
        if abs(first.true_drop - second.true_drop) >= MIN_SCORE_DIFFERENCE
    ]
    small = [entry for copies in heads for entry in copies[:-1] if entry.true_drop < SMALL_DROP]
    is_covered = [
        each.compute_upper_bound(CONFIDENCE) >= entry.true_drop for entry in small for each in entry.estimates
    ]
    ratio = sum(entry.drop for entry in small) / sum(entry.true_drop for entry in small)
    ruined = min(copies[-1].drop for copies in heads)
    return [
        task,
        len(heads),
        f"{sum(pairs)} of {len(pairs)}",
        f"{ruined:.2f}",
        f"{ratio:.1f}",
        f"{np.mean(is_covered):.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="the estimators' constants were chosen on seed 0")
    parser.add_argument("--tasks", nargs="+", help="train only the heads of these tasks")
    parser.add_argument("--rows", type=Path, help="a TSV file for the figures of each degraded copy")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)
    outcomes, by_task, rows = Counter(), {}, []
    for problem in list(chain(vectors.create_problems(), sequences.create_problems(), images.create_problems())):
        if arguments.tasks and problem.task not in arguments.tasks:
            continue
        train(problem)
        with torch.no_grad():
            inputs = problem.draw(DRAW_COUNT * problem.sample_count)[0]
            graphs = [export(problem, inputs, is_named=is_named) for is_named in (True, False)]
            results = [classify_outcome(problem, graph, inputs) for graph in graphs]
            copies = measure_copies(problem, graphs[0], inputs)
        outcomes.update(enumerate(results))
        by_task.setdefault(problem.task, []).append(copies)
        drops = ", ".join(f"{100 * entry.drop:.1f}/{100 * entry.true_drop:.1f}" for entry in copies)
        print(f"{problem.task}, {problem.variant}: {' | '.join(results)}; estimated/true: {drops}", flush=True)
        rows += [
            (
                problem.task,
                problem.variant,
                entry.true_drop,
                each.drop,
                each.standard_error,
                each.systematic_error,
                each.changed_rate,
            )
            for entry in copies
            for each in entry.estimates
        ]
    if arguments.rows:
        arguments.rows.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    counts = [[outcome, outcomes[0, outcome], outcomes[1, outcome]] for outcome in OUTCOMES]
    print(markdown(["scored under", "named outputs", "unnamed outputs"], counts))
    header = ["task", "heads", "pairs in the true order", "least drop when ruined", "estimate / truth", "bound holds"]
    print(markdown(header, [summarize_task(task, heads) for task, heads in by_task.items()]))


if __name__ == "__main__":
    main()
