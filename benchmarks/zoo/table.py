"""The zoo's results as Markdown."""

from pathlib import Path
from statistics import median

from benchmarks.jobs import markdown, stored
from benchmarks.zoo.catalogue import EXCEPTIONS, ZOO, Architecture
from benchmarks.zoo.checks import shortfall

TOOLS = {"planc": "planc", "onnxsim": "onnxsim", "torch-pruning": "Torch-Pruning"}


def zoo_table(run: Path) -> str:
    """A summary for each tool, then a row for each architecture with a figure for each of its exporters."""
    summary = []
    for step, tool in TOOLS.items():
        tried = [(one, results) for one in ZOO if any(results := _results(run, step, one))]
        ran = [results for _, results in tried if not any("error" in result for result in results)]
        met = sum(not any(shortfall(step, one, result) for result in results) for one, results in tried)
        removed = [min(result["removed"] for result in results if result) for results in ran]
        summary.append([tool, len(tried), len(ran), met, f"{median(removed or [0]):.0%}"])
    rows = [
        [one.name, one.kind, ", ".join(one.exporters), *(_cell(_results(run, step, one)) for step in (*TOOLS, "dead"))]
        for one in ZOO
    ]
    return "\n\n".join(
        [
            markdown(["Tool", "Architectures tried", "Result runs", "Meets the target", "Median removed"], summary),
            markdown(["Architecture", "Kind", "Exporters", *TOOLS.values(), "planc, dead channels"], rows),
            markdown(["File", "MACs", "At run time", "Parameters", "In the source"], _count_rows(run)),
        ]
    )


def faults(run: Path, models: Path) -> list[str]:
    found = []
    for one in ZOO:
        for file in map(one.file, one.exporters):
            results = {step: stored(run / step / f"{file}.json") for step in EXCEPTIONS}
            causes = {
                step: result.get("error", "") if one.name in EXCEPTIONS[step] else shortfall(step, one, result)
                for step, result in results.items()
            }
            causes["export"] = stored(models / "records" / f"{file}.json").get("error", "")
            found += [f"{file}, {step}: {cause}" for step, cause in causes.items() if cause]
    return found


def _count_rows(run: Path) -> list[list[object]]:
    files = (one.file(exporter) for one in ZOO for exporter in one.exporters)
    return [
        [file, *(f"{figure:,}" if figure else "-" for key in ("macs", "params") for figure in counts.get(key, (0, 0)))]
        for file in files
        if (counts := stored(run / "counts" / f"{file}.json").get("counts"))
    ]


def _results(run: Path, step: str, architecture: Architecture) -> list[dict]:
    names = [architecture.name] if step == "torch-pruning" else map(architecture.file, architecture.exporters)
    return [stored(run / step / f"{name}.json") for name in names]


def _cell(results: list[dict]) -> str:
    texts = [_text(result) for result in results]
    return texts[0] if len(set(texts)) == 1 else ", ".join(texts)


def _text(result: dict) -> str:
    if "error" in result:
        return result["error"] if result["error"].startswith("over ") else "fails"
    if not result:
        return "-"
    return f"{result['removed']:.0%}" + (" changed" if result.get("unchanged") is False else "")
