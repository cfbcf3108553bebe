"""No command replaces a file that is not its own kind of output."""

import json
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from planc.cli import main
from planc.measure import latency

RELEASED = Path(__file__).parents[1] / "released/files"
STRANGERS = {
    "model": "branches.onnx",
    "lock": "zero.lock.json",
    "profile": "classifier.profile.json",
    "golden": "ratio.golden",
    "checkpoint": "tuned.checkpoint.safetensors",
    "plan": "zero.json",
    "recipe": "recipe.json",
    "data": "data/val.npz",
    "table": "study.results/trials.csv",
    "notes": "notes.md",
    "page": "index.html",
}
APPLY = "apply ratio.json classifier.onnx -o out.onnx"
FINETUNE = "finetune short.json classifier.onnx -o out.onnx --restart"
SWEEP = "sweep study.json -o study.results --workers 1 --no-timing"
OUTPUTS = [
    (APPLY, "out.onnx", "model"),
    (APPLY, "out.lock.json", "lock"),
    ("check ratio.json classifier.onnx --golden out --update", "out", "golden"),
    ("profile classifier.onnx --prunings 0 -o out.json", "out.json", "profile"),
    *(
        (f"report classifier.onnx --no-measure -o out.{suffix}", f"out.{suffix}", None)
        for suffix in ("txt", "json", "csv", "md", "html")
    ),
    ("report classifier.onnx --plan ratio.json -o out.txt", "out.txt", None),
    (FINETUNE, "out.onnx", "model"),
    (FINETUNE, "out.checkpoint.safetensors", "checkpoint"),
    (FINETUNE, "out.history.json", None),
    (SWEEP, "study.results/winner-0.5.json", None),
    ("frontier refit.json classifier.onnx -o points", "points/frontier.csv", None),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "project"))
    monkeypatch.setattr(latency, "SECONDS", 0)
    Path("notes.md").write_text("### Notes on planc\n")
    Path("index.html").write_text("<!doctype html>\n<title>Mine</title>\n")
    Path("short.json").write_text(json.dumps(json.loads(Path("recipe.json").read_text()) | {"steps": 1}))


def planc(command):
    if command.startswith(("finetune", "train")) and not find_spec("torch"):
        pytest.skip("needs the extra torch")
    return main(command.split())


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(("command", "output", "kind"), OUTPUTS)
def test_an_output_replaces_its_own_kind_and_no_other(command, output, kind, capsys):
    assert [planc(command), planc(command)] == [0, 0]
    for stranger in (path for other, path in STRANGERS.items() if other != kind):
        shutil.copy(stranger, output)
        before = files()
        assert planc(command) == 2, stranger
        assert f"{output}: " in capsys.readouterr().err
        assert files() == before


@pytest.mark.parametrize(
    "command",
    [
        "apply ratio.json classifier.onnx -o link.onnx",
        "check refit.json classifier.onnx --golden data/train.npz --update",
        "finetune short.json classifier.onnx -o link.onnx",
        "finetune short.json branches.onnx --teacher classifier.onnx -o link.onnx",
        "finetune short.json classifier.onnx --data data/train.npz -o data/train.npz",
        "train vgg.json --weights classifier.onnx -o link.onnx",
        "train vgg.json -o zero.json",
    ],
)
def test_nor_an_input_by_whatever_name(command, capsys):
    os.link("classifier.onnx", "link.onnx")
    recipe = {"model": {"name": "vgg16"}, "data": {"path": "data", "size": 32}}
    Path("vgg.json").write_text(json.dumps(json.loads(Path("short.json").read_text()) | recipe))
    before = files()
    assert planc(command) == 2
    assert "overwrit" in capsys.readouterr().err
    assert files() == before


def test_an_empty_file_and_a_reformatted_one_are_replaced():
    Path("out.onnx").touch()
    lock = json.loads(Path("zero.lock.json").read_text())
    Path("out.lock.json").write_text(json.dumps(lock, sort_keys=True, separators=(" ,", " : ")), "utf-16")
    assert planc(APPLY) == 0


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_replaced_by_a_file():
    os.mkfifo("pipe")
    assert planc("report classifier.onnx -o pipe") == 2
    assert Path("pipe").is_fifo()


def test_a_fine_tuned_model_does_not_inherit_a_lock():
    assert [planc(APPLY), planc(FINETUNE)] == [0, 0]
    assert not Path("out.lock.json").exists()
    shutil.copy("zero.json", "out.lock.json")
    assert planc(FINETUNE) == 0
    assert Path("out.lock.json").exists()


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("apply ratio.json {}", "model.pruned.onnx"),
        ("profile {} --prunings 0", "model.profile.json"),
        ("finetune short.json {}", "model.finetuned.onnx"),
    ],
)
def test_nothing_is_written_into_the_hugging_face_cache(command, output):
    cached = Path("hub/models--someone--net/snapshots/0123abcd/onnx/model.onnx")
    cached.parent.mkdir(parents=True)
    shutil.copy("classifier.onnx", cached)
    assert planc(command.format(cached)) == 0
    assert Path(output).is_file()
    assert list(cached.parent.iterdir()) == [cached]


def test_a_sweep_removes_its_own_stale_winner_and_keeps_the_users():
    shutil.copy("study.results/winner-0.5.json", "study.results/winner-edited.json")
    for ratio in ("0.25", "0.75"):
        Path("other.json").write_text(Path("study.json").read_text().replace("0.5", ratio))
        assert planc(SWEEP.replace("study.json", "other.json")) == 0
        winners = {path.name for path in Path("study.results").glob("winner-*")}
        assert winners == {f"winner-{ratio}.json", "winner-edited.json"}
