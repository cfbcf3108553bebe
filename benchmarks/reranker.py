"""A cross-encoder from a JSON Lines file to a checked result, against ONNX Runtime's `quantize_dynamic`.

Each query is a WordNet noun. Its candidates are its definition and those of other nouns of the same lexicographer
file, such as animals or foods. The scored queries are not among those that planc is given.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import planc
from benchmarks.jobs import markdown, run_once, store, stored
from planc.data.dataset import open_dataset
from planc.formats.data import DataSpec
from planc.graph.load import load
from planc.runtime.session import Session

MODEL_NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDNET_PATH = Path("/usr/share/wordnet/data.noun")
CANDIDATE_COUNT = 8
COLUMNS = {"text": ["query", "passage"], "group": "query", "label": "relevance"}
CPU_SECONDS = 7200


def export_model(directory: Path) -> dict:
    """Write model.onnx with its tokenizer.json and config.json, as Hugging Face's exporter lays them out."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL_NAME, attn_implementation="eager").eval()
    example = tokenizer(["a query", "another"], ["a passage", "a longer passage"], padding=True, return_tensors="pt")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    tokenizer.save_pretrained(directory)
    model.config.save_pretrained(directory)
    torch.onnx.export(
        model,
        tuple(example[name] for name in names),
        directory / "model.onnx",
        input_names=names,
        output_names=["logits"],
        dynamic_axes={name: {0: "batch", 1: "sequence"} for name in names} | {"logits": {0: "batch"}},
        dynamo=False,
    )
    return {}


def write_queries(directory: Path, query_counts: dict[str, int]) -> None:
    """Write one file for each key of `query_counts`. No two files share a query or a passage."""
    definitions, categories = defaultdict(list), {}
    for line in WORDNET_PATH.read_text().splitlines():
        if line[:1].isdigit():
            word = line.split()[4].replace("_", " ").lower()
            definitions[word].append(line.partition("| ")[2].split('; "')[0].strip())
            categories[word] = line.split()[1]
    generator = np.random.default_rng(0)
    words_by_definition = {senses[0]: word for word, senses in definitions.items() if len(senses) == 1}
    pending, candidate_lists = defaultdict(list), []
    for word in generator.permutation(list(words_by_definition.values())).tolist():
        pending[categories[word]].append(word)
        if len(pending[categories[word]]) == CANDIDATE_COUNT:
            candidate_lists.append(pending.pop(categories[word]))
    remaining = iter(generator.permutation(candidate_lists).tolist())
    for name, query_count in query_counts.items():
        rows = [
            {"query": f"what is {words[0]}", "passage": definitions[word][0], "relevance": int(word == words[0])}
            for words in (next(remaining) for _ in range(query_count))
            for word in generator.permutation(words).tolist()
        ]
        (directory / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def compile_model(directory: Path) -> dict:
    data = {"path": "samples.jsonl", "columns": COLUMNS}
    plan = {"version": 1, "allocation": {"kind": "fastest"}, "max_drop": 0.01, "task": "ranking", "data": data}
    store(directory / "plan.json", plan)
    command = [sys.executable, "-m", "planc", "apply", directory / "plan.json", directory / "model.onnx"]
    subprocess.run([*command, "-o", directory / "planc.onnx"], check=True)
    return {}


def quantize_baselines(directory: Path) -> dict:
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    quantize_dynamic(directory / "model.onnx", directory / "dynamic.onnx")
    optimize_model(str(directory / "model.onnx"), "bert", opt_level=0).save_model_to_file(str(directory / "fused.onnx"))
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(directory / "fused.onnx", directory / "fused_dynamic.onnx", extra_options=options)
    return {}


def measure_models(directory: Path, paths: dict[str, Path]) -> dict:
    """Each query's candidates are one batch, which the models run in turn on one thread."""
    spec = DataSpec.model_validate({"columns": COLUMNS})
    dataset = open_dataset(spec, load(directory / "model.onnx").graph, directory / "unseen.jsonl")
    sessions = {name: Session(path, threads=1) for name, path in paths.items()}
    results = {name: {"ndcg": [], "batch_seconds": 0.0} for name in paths}
    for indices in np.arange(len(dataset)).reshape(-1, CANDIDATE_COUNT):
        feeds, relevant_index = dataset.batch(indices), dataset.relevance[indices].argmax()
        for name, session in sessions.items():
            start = time.thread_time()
            scores = session.run(feeds)[0].ravel()
            results[name]["batch_seconds"] += time.thread_time() - start
            results[name]["ndcg"].append(1 / np.log2(1 + np.sum(scores >= scores[relevant_index])))
    timings = planc.bench(*paths.values(), shapes=stored(directory / "planc.lock.json")["shapes"], seconds=10)
    for result, timing in zip(results.values(), timings, strict=True):
        result["pair_ms"] = timing.share * timings[0].median_ms
    return results


def format_row(name: str, results: dict) -> list[object]:
    result, baseline = results[name], results["quantize_dynamic"]
    losses = 100 * np.subtract(results["float"]["ndcg"], result["ndcg"])
    return [
        name,
        f"{100 * np.mean(result['ndcg']):.1f}",
        f"{losses.mean():z.1f} ± {1.96 * losses.std(ddof=1) / np.sqrt(len(losses)):.1f}",
        f"{baseline['pair_ms'] / result['pair_ms']:.2f}×",
        f"{baseline['batch_seconds'] / result['batch_seconds']:.2f}×",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the models, data and results; finished steps are not rerun")
    parser.add_argument("--queries", type=int, default=800, help="how many planc is given (default: %(default)s)")
    parser.add_argument("--unseen-queries", type=int, default=500, help="how many are scored (default: %(default)s)")
    parser.add_argument("--prepare", action="store_true", help="stop after the export and the baselines")
    arguments = parser.parse_args()
    (directory := arguments.directory.resolve()).mkdir(parents=True, exist_ok=True)
    write_queries(directory, {"unseen.jsonl": arguments.unseen_queries, "samples.jsonl": arguments.queries})
    stems = {"float": "model", "quantize_dynamic": "dynamic", "fused, quantize_dynamic": "fused_dynamic"}
    paths = {name: directory / f"{stem}.onnx" for name, stem in (stems | {"planc": "planc"}).items()}
    steps = {
        "export": lambda: export_model(directory),
        "baselines": lambda: quantize_baselines(directory),
        "search": lambda: compile_model(directory),
        "results": lambda: measure_models(directory, paths),
    }
    for name, step in steps.items():
        if name == "search" and arguments.prepare:
            return
        if "error" in (results := run_once(directory / f"{name}.json", step, CPU_SECONDS)):
            sys.exit(f"{name} failed; see {directory / name}.log")
    header = ["Model", "NDCG@10", "Loss, 95% interval", "Speed, one pair", f"Speed, {CANDIDATE_COUNT} pairs"]
    print(markdown(header, [format_row(name, results) for name in paths]))


if __name__ == "__main__":
    main()
