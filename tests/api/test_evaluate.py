import json
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from planc.api.evaluate import evaluate
from planc.base.errors import InputError
from planc.cli import main
from planc.measure.accuracy import accuracy, best_classes


def model(signature, body):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{ {body} }}')


def classifier(batch="n", operator="Identity"):
    return model(f"(float[{batch}, 6] x) => (float[{batch}, 6] y)", f"y = {operator}(x)")


def saved(tmp_path, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return tmp_path / "data.npz"


def test_scores_match_a_worked_example():
    result = accuracy(np.array([0, 0, 1, 1, 1, 3]), np.array([0, 0, 0, 1, 1, 1]), "abcd")
    assert result.top1 == pytest.approx(4 / 6)
    rows = [(one.name, one.samples, one.precision, one.recall) for one in result.classes]
    assert rows == [("a", 3, 1, 2 / 3), ("b", 3, 2 / 3, 2 / 3), ("d", 0, 0, 0)]
    assert result.macro_f1 == pytest.approx((0.8 + 2 / 3 + 0) / 3)


def test_ties_and_unsigned_scores_rank_as_argmax_does():
    assert best_classes(np.array([[0, 200, 200]], np.uint8)).tolist() == [[1, 2, 0]]


@pytest.mark.parametrize("batch", ["n", 1, 4])
def test_every_sample_counts_once_whatever_the_models_batch(tmp_path, batch):
    data = saved(tmp_path, x=np.tile(-np.arange(6.0), (35, 1)), labels=np.repeat([0, 4, 5], [20, 10, 5]))
    result = evaluate(classifier(batch), data)
    assert (result.samples, result.accuracy.top1, result.accuracy.top5) == (35, 20 / 35, 30 / 35)


def test_agreement_needs_no_labels(tmp_path):
    data = saved(tmp_path, x=np.array([[3.0, -4, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]]))
    result = evaluate(classifier(operator="Relu"), data, against=classifier(1, "Abs"))
    [agreement] = result.agreement
    assert result.accuracy is None
    assert (agreement.top1, agreement.cosine, agreement.relative_error) == pytest.approx((0.5, 0.8, 0.4))


def test_token_embeddings_are_pooled_under_the_mask(tmp_path):
    signature = "(float[n, 2, 2] x, int64[n, 2] attention_mask) => (float[n, 2, 2] y)"
    data = saved(tmp_path, x=np.array([[[1.0, 0], [0, -1]]]), attention_mask=np.array([[1, 0]]))
    [agreement] = evaluate(model(signature, "y = Abs(x)"), data, against=model(signature, "y = Identity(x)")).agreement
    assert (agreement.cosine, agreement.pooled_cosine, agreement.top1) == (0, 1, None)


def test_what_cannot_be_scored_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no labels"):
        evaluate(classifier(), saved(tmp_path, x=np.ones((2, 6))))
    with pytest.raises(InputError, match=r"data\.npz: sample 1: has the label 6"):
        evaluate(classifier(), saved(tmp_path, x=np.ones((2, 6)), labels=[1, 6]))
    with pytest.raises(InputError, match="holds NaN"):
        evaluate(classifier(operator="Sqrt"), saved(tmp_path, x=-np.ones((2, 6)), labels=[1, 2]))
    with pytest.raises(InputError, match="other inputs"):
        evaluate(classifier(), tmp_path / "data.npz", against=model("(float[1] z) => (float[1] y)", "y = Abs(z)"))


@pytest.fixture
def command(tmp_path):
    """A model that names the strongest colour, and class folders in which one photo is misfiled."""
    colours = model("(float[1, 3, 2, 2] x) => (float[1, 3, 1, 1] y)", "y = GlobalAveragePool(x)")
    onnx.save(colours, tmp_path / "m.onnx")
    for name, colour in {"a/1": "red", "b/1": "lime", "c/1": "blue", "c/2": "red"}.items():
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5, 3), colour).save(tmp_path / "photos" / f"{name}.png")
    return ["eval", str(tmp_path / "m.onnx"), "--data", str(tmp_path / "photos")]


def test_the_command_scores_class_folders(command, capsys):
    assert main([*command, "--preprocess", "unit", "--per-class", "--against", command[1]]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["c", "2", "100.00%", "50.00%", "66.67%"] in rows
    assert ["y", "100.00%", "1.0000", "0.0000"] in rows


def test_preprocessing_may_come_from_a_file(command, tmp_path, capsys):
    (tmp_path / "p.json").write_text('{"channels": "bgr"}')
    assert main([*command, "--preprocess", str(tmp_path / "p.json"), "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"]["top1"] == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "not stated"), (["--preprocess", "imagnet"], "imagenet"), (["--samples", "0"], "samples")],
)
def test_bad_options_exit_2(command, capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main([*command, *options]))
    assert message in capsys.readouterr().err


def test_class_names_must_cover_the_outputs(command, tmp_path, capsys):
    (tmp_path / "photos" / "d").mkdir()
    assert main([*command, "--preprocess", "unit"]) == 2
    assert "names 4 classes" in capsys.readouterr().err


def test_a_plan_gives_the_path_and_preprocessing_but_not_the_sample_count(command, tmp_path, capsys):
    data = {"path": "photos", "samples": 1, "preprocess": {"channels": "bgr"}}
    (tmp_path / "plan.json").write_text(json.dumps({"version": 1, "data": data}))
    assert main([*command[:2], "--plan", str(tmp_path / "plan.json"), "--format", "json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["samples"], result["accuracy"]["top1"]) == (4, 0.5)


def test_a_detector_is_recognised_by_its_output(command, capsys):
    boxes = model(
        "(float[1, 3, 32, 32] x) => (float[1, 6, 512] y)", "s = Constant<value_ints=[1, 6, 512]>() y = Reshape(x, s)"
    )
    onnx.save(boxes, command[1])
    main([*command, "--task", "detection"])
    stated = capsys.readouterr()
    main(command)
    assert capsys.readouterr() == stated
    assert "preprocessing" not in stated.err
    assert main([*command, "--classes", "a,b", "--output", "y"]) == 2
    assert "--output: does not apply to detection" in capsys.readouterr().err


def test_the_last_line_is_the_drop_that_the_accuracies_show(tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(100, 6))
    data, right = saved(tmp_path, x=x, labels=x.argmax(1)), np.mean(np.abs(x).argmax(1) == x.argmax(1))
    onnx.save(classifier(operator="Abs"), tmp_path / "new.onnx")
    onnx.save(classifier(4), tmp_path / "old.onnx")
    assert main(["eval", str(tmp_path / "new.onnx"), "--against", str(tmp_path / "old.onnx"), "--data", str(data)]) == 0
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith(f"Drop (classification): {100 * (1 - right):.1f} points")
    assert last.endswith(f"on 100 samples: 100.0% to {right:.1%}. Changed answers: {1 - right:.1%}.")


def test_folders_are_matched_to_the_names_in_the_model(command):
    colours = onnx.load(command[1])
    colours.metadata_props.add(key="names", value="{0: 'c', 1: 'b', 2: 'a'}")
    result = evaluate(colours, command[3], preprocess="unit").accuracy
    assert [(one.name, one.samples, one.recall) for one in result.classes] == [("c", 2, 0.5), ("b", 1, 1), ("a", 1, 0)]


@pytest.mark.parametrize("operator", ["Identity", "Sigmoid"])
def test_one_score_decides_between_two_classes(tmp_path, operator):
    data = saved(tmp_path, x=np.array([[-2.0], [0.2], [3], [-0.1]]), labels=[0, 1, 1, 1])
    assert evaluate(model("(float[n, 1] x) => (float[n, 1] y)", f"y = {operator}(x)"), data).accuracy.top1 == 0.75


def test_a_metric_needs_no_data(command, tmp_path, capsys):
    (tmp_path / "score.py").write_text("def outputs(session): return len(session.get_outputs()[0].shape)")
    onnx.save(classifier(), tmp_path / "flat.onnx")
    metric = ["--metric", f"{tmp_path / 'score.py'}:outputs"]
    assert main([*command[:2], *metric]) == 0
    assert capsys.readouterr().out == "Your metric: 4\n"
    assert main(["eval", str(tmp_path / "flat.onnx"), "--against", command[1], *metric]) == 0
    assert capsys.readouterr().out.startswith("Drop: 2 by your metric, from 4 to 2. It is not held out")


def test_a_ranking_is_scored_from_a_table(tmp_path, capsys):
    rows = [f"q{query},{3 - rank},{int(rank == query % 2)}" for query in range(20) for rank in range(3)]
    (tmp_path / "pairs.csv").write_text("\n".join(["query,x,relevance", *rows]))
    for name, operator in (("model", "Identity"), ("reversed", "Neg")):
        onnx.save(model("(float[n,1] x) => (float[n,1] y)", f"y = {operator}(x)"), tmp_path / f"{name}.onnx")
    options = ["--data", str(tmp_path / "pairs.csv"), "--columns", "group=query", "--columns", "label=relevance"]
    assert main(["eval", str(tmp_path / "model.onnx"), *options, "--task", "ranking", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["ranking"] == pytest.approx({"ndcg": 0.8155, "mrr": 0.75}, abs=1e-4)
    against = ["--against", str(tmp_path / "model.onnx"), "--score", "mrr"]
    assert main(["eval", str(tmp_path / "reversed.onnx"), *options, *against]) == 0
    assert "Drop (ranking): 33.3 points of MRR@10" in capsys.readouterr().out
