"""The command line: results, exit codes, and that bad input loses nothing."""

import errno
import json
import subprocess
import sys
from pathlib import Path
from typing import get_args

import jsonschema
import numpy as np
import onnx
import pytest

import planc
from planc.api.validate import DocumentKind
from planc.cli import main
from planc.compiler import publish as output
from scripts.operator_table import with_operator_table
from tests.support import chain

ROOT = Path(__file__).parents[2]
HALF = '{\n  "version": 1,\n  "allocation": {"kind": "uniform", "ratio": 0.5}\n}\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(32, 32, 4), "model.onnx")
    Path("plan.json").write_text(HALF)
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}


def test_apply_writes_a_model_and_a_lock_that_replays(folder, capsys):
    assert main(["apply", "plan.json", "model.onnx"]) == 0
    assert "Verified" in capsys.readouterr().out
    first = contents(folder)
    assert sorted(first) == ["model.onnx", "model.pruned.lock.json", "model.pruned.onnx", "plan.json"]
    jsonschema.validate(
        json.loads(first["model.pruned.lock.json"]), json.loads((ROOT / "schemas/lock.schema.json").read_text())
    )
    for source in ("plan.json", "model.pruned.lock.json"):
        assert main(["apply", source, "model.onnx"]) == 0
        assert contents(folder) == first
    onnx.save(chain(32, 32, 4, seed=1), "model.onnx")
    assert main(["apply", "model.pruned.lock.json", "model.onnx"]) == 2
    assert "different model" in capsys.readouterr().err


@pytest.mark.parametrize("kept", [{"c1": "0-99"}, {"c1": "5-2"}, {"c3": "0"}, {"nope": "0"}])
def test_an_edited_lock_that_does_not_fit_is_refused(kept):
    model = chain(32, 32, 4)
    lock = json.loads(planc.apply(json.loads(HALF), model).lock.text())
    with pytest.raises(planc.InputError, match="kept"):
        planc.apply(lock | {"kept": kept}, model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_plans_saved_on_windows(folder, encoding):
    Path("plan.json").write_text(HALF, encoding, newline="\r\n")
    assert planc.apply("plan.json", "model.onnx").lock == planc.apply(json.loads(HALF), "model.onnx").lock


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        (HALF.replace("allocation", "alocation"), ["alocation", "'allocation'"]),
        (HALF.replace("ratio", "ration"), ["allocation.ration", "'ratio'"]),
        (HALF.replace("0.5", "30"), ["allocation.ratio", "write 0.3"]),
        (HALF.replace("0.5", '"50%"'), ["allocation.ratio", "number"]),
        (HALF.replace("0.5", "NaN"), ["allocation.ratio", "finite"]),
        (HALF.replace("uniform", "unifrom"), ["allocation", "'uniform'"]),
        (HALF.replace("}\n}", "},\n}"), ["plan.json:", "trailing"]),
        ('{"version": 1, "layers": {"c1": 0.5, "c1": 0.2}}', ["'c1'", "twice"]),
        ('{"version": 1, "layers": {"C1x": 0.5}}', ["layers.C1x", "'c1'"]),
        ('{"version": 1, "layers": {"c1": 30}}', ["layers.c1", "write 0.3"]),
        ('{"version": 1, "layers": {"c1": {"kepe": 3}}}', ["layers.c1.kepe", "'keep'"]),
        ('{"version": 1, "criterion": "reconstruction", "layers": {"c1": 0.5}}', ["criterion", "--data"]),
        ('{"version": 1, "allocation": {"kind": "budget"}}', ["max_flops"]),
        ('{"version": 1, "allocation": {"kind": "budget", "max_params": "9 million"}}', ["max_params", "9.19M"]),
        ('{"version": 2}', ["version"]),
        ("{}", ["'version' is missing"]),
        ("[" * 100_000, ["nested deeper"]),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_plan_is_named_with_a_way_out(folder, capsys, plan, words):
    Path("plan.json").write_text(plan)
    before = contents(folder)
    assert main(["apply", "plan.json", "model.onnx"]) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in words), message
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("content", "arguments", "words"),
    [
        (None, ["model.onnx", "plan.json"], "order of the arguments"),
        (None, ["plan.json", "plan.json"], "order of the arguments"),
        (None, ["plan.json", "absent.onnx"], "No such file"),
        (None, ["plan.json", "."], "not a file"),
        (None, ["plan.json", "model.onnx", "-o", "./model.onnx"], "overwrite the input"),
        (None, ["plan.json", "model.onnx", "-o", "plan.json"], "overwrite the input"),
        (None, ["plan.json", "model.onnx", "-o", "plan.json/out.onnx"], "cannot be written"),
        (None, ["plan.json", "model.onnx", "--shape", "image=1,3,8,8"], "no input 'image'"),
        (chain(32, 4).SerializeToString()[:3000], ["plan.json", "model.onnx"], "truncated"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
            ["plan.json", "model.onnx"],
            "git lfs pull",
        ),
        (b"PK\x03\x04" + bytes(100), ["plan.json", "model.onnx"], "PyTorch checkpoint"),
        (b"", ["plan.json", "model.onnx"], "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_with_a_way_out(folder, capsys, content, arguments, words):
    if content is not None:
        Path("model.onnx").write_bytes(content)
    before = contents(folder)
    assert main(["apply", *arguments]) == 2
    assert words in capsys.readouterr().err
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("failure", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space left"), 2)]
)
def test_earlier_files_are_whole_after_a_failed_write(folder, monkeypatch, failure, status):
    main(["apply", "plan.json", "model.onnx"])
    Path("plan.json").write_text(HALF.replace("0.5", "0.8"))
    before = contents(folder)

    def fail_halfway(_proto, _store, path):
        path.write_bytes(b"half")
        raise failure

    monkeypatch.setattr(output, "write_model", fail_halfway)
    assert main(["apply", "plan.json", "model.onnx"]) == status
    assert contents(folder) == before


def test_check_shows_drift_as_a_diff(folder, capsys):
    arguments = ["check", "plan.json", "model.onnx", "--golden", "golden.txt"]
    assert [main(arguments), main([*arguments, "--update"]), main(arguments)] == [2, 0, 0]
    Path("golden.txt").write_text(Path("golden.txt").read_text(), "utf-8-sig", newline="\r\n")
    assert main(arguments) == 0
    Path("plan.json").write_text(HALF.replace("0.5", "0.8"))
    assert main(arguments) == 1
    assert "\n-c1 [1, 16, 8, 8]" in capsys.readouterr().out


def test_near_ties_rank_the_same_whatever_the_rounding():
    plan = {"version": 1, "allocation": {"kind": "global", "ratio": 0.5}, "align": 1}
    noise = [np.random.default_rng(seed).integers(0, 2, (32, 32, 3, 3)) for seed in (0, 1)]
    models = [
        chain(32, 32, 4, b1=0, b2=0, w1=0.1, w2=np.float32(0.1) + each * np.float32(2**-27), w3=0.1) for each in noise
    ]
    first, second = (planc.apply(plan, model).lock.kept for model in models)
    assert first == second == {"c1": "0-15", "c2": "0-15"}


@pytest.mark.parametrize("golden", sorted((ROOT / "tests/goldens").glob("*.golden")), ids=lambda path: path.stem)
def test_committed_goldens(golden):
    assert planc.check(ROOT / "plans" / f"{golden.stem}.json", ROOT / "examples/fashion/model.onnx", golden).diff == ""


@pytest.mark.parametrize("kind", get_args(DocumentKind))
def test_published_schemas_have_not_drifted(kind):
    assert json.loads((ROOT / f"schemas/{kind}.schema.json").read_text()) == planc.schema(kind), "run `make schemas`"


def test_shipped_documents_fit_their_published_schemas():
    paths = [path for folder in ("plans", "recipes", "examples") for path in (ROOT / folder).rglob("*.json")]
    assert len(paths) > 15
    for path in paths:
        published = ROOT / f"schemas/{planc.validate(path)}.schema.json"
        content = json.loads(path.read_text())
        jsonschema.validate(content, json.loads(published.read_text()))
        assert (path.parent / content.get("$schema", published)).resolve() == published.resolve()


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["--help"], {"numpy", "pydantic", "onnxruntime", "torch"}),
        (["validate", "plan.json"], {"onnx", "onnxruntime", "torch"}),
        (["report", "model.onnx"], {"onnxruntime", "scipy", "torch"}),
        (["apply", "plan.json", "model.onnx"], {"scipy", "torch"}),
    ],
)
def test_commands_import_only_what_they_need(folder, arguments, absent):
    program = f"import sys, planc.cli\ntry: sys.exit(planc.cli.main({arguments}))\nfinally: print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert absent.isdisjoint(modules)


def test_the_operator_table_has_not_drifted():
    page = (ROOT / "docs/operators.md").read_text(encoding="utf-8")
    assert with_operator_table(page) == page, "run `make schemas`"
