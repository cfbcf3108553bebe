"""Time and peak memory at ten times the nodes, and at ten times the weights. Linux only; needs 8 GB of disk."""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

from benchmarks.footprint import measure
from benchmarks.jobs import markdown, store

# Blocks of five nodes, and their width.
MODELS = {
    "nodes": {"5,000 nodes": (1000, 16), "50,000 nodes": (10_000, 16)},
    "weights": {"0.5 GB": (4, 4096), "5 GB": (40, 4096)},
}


def write_model(path: Path, blocks: int, width: int) -> None:
    """One residual stream, which couples layers from the first block to the last."""
    import numpy as np
    from onnx import TensorProto, helper, save

    def weight(name: str, *shape: int) -> str:
        weights.append(tensor := TensorProto(name=name, data_type=TensorProto.FLOAT, dims=shape))
        values = np.random.default_rng(len(weights)).random(shape, np.float32) - 0.5
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=data.name)
        tensor.external_data.add(key="offset", value=str(file.tell()))
        file.write(values / np.float32(width))
        return name

    def node(op: str, name: str, *inputs: str) -> str:
        nodes.append(helper.make_node(op, inputs, [name], name))
        return name

    nodes, weights = [], []
    with (data := path.with_suffix(".data")).open("wb") as file:
        stream = node("Conv", "stem", "x", weight("stem.weight", width, 3, 1, 1))
        for block in range(blocks):
            inner = stream
            for name in (f"block{block}.first", f"block{block}.second"):
                inner = node("Conv", name, inner, weight(f"{name}.weight", width, width, 1, 1))
                inner = node("Tanh", f"{name}.tanh", inner)
            stream = node("Add", f"block{block}.sum", stream, inner)
        node("Conv", "y", stream, weight("head.weight", 3, width, 1, 1))
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 3, 4, 4))] for name in "xy"]
    graph = helper.make_graph(nodes, "scaling", *ends, weights)
    save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]), path)


def commands(folder: Path) -> dict[str, list[object]]:
    model, uniform, budget = (folder / name for name in ("model.onnx", "uniform.json", "budget.json"))
    store(uniform, {"version": 1, "allocation": {"kind": "uniform", "ratio": 0.5}})
    store(budget, {"version": 1, "allocation": {"kind": "budget", "max_flops": 0.6}})
    return {
        "report": ["report", model],
        "explain": ["explain", model],
        "init": ["init", model],
        "apply": ["apply", uniform, model, "--no-verify"],
        "budget": ["apply", budget, model, "--no-verify"],
        "check": ["check", uniform, model, "--golden", folder / "model.golden", "--update", "--no-verify"],
        "verified": ["apply", uniform, model],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--skip", nargs="+", default=[], metavar="COLUMN")
    arguments = parser.parse_args()
    rows = []
    for name, size in (entry for kind in arguments.kinds for entry in MODELS[kind].items()):
        with tempfile.TemporaryDirectory() as folder:
            # In a child process: a child's peak memory counts what its parent held when it started.
            writer = multiprocessing.Process(target=write_model, args=(Path(folder, "model.onnx"), *size))
            writer.start()
            writer.join()
            runs = {title: words for title, words in commands(Path(folder)).items() if title not in arguments.skip}
            costs = [measure([sys.executable, "-m", "planc", *words]) for words in runs.values()]
        rows.append([name, *(f"{seconds:.1f} s, {mib:,.0f} MiB" for seconds, mib in costs)])
    print(markdown(["Model", *runs], rows))


if __name__ == "__main__":
    main()
