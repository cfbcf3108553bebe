"""Which tasks an output is scored under, and when the plan must state one."""

import json

import numpy as np
import onnx
import pytest

import planc
from planc.base.errors import InputError
from planc.data.dataset import from_arrays
from planc.graph.load import load
from planc.measure.agreement import Evaluator
from planc.measure.agreement.ambiguity import get_output_tasks
from tests.measure.agreement.support import compute_agreement, create_reference, draw_normal
from tests.support import build

X = draw_normal(40, 8)
TEXT = {"input_ids": np.ones((8, 9), np.int64), "attention_mask": np.ones((8, 9), np.int64)}
CLASSES, VALUES = ["classification", "multilabel"], ["regression"]


def build_head(width, body="y = Identity(h)", name="y"):
    body = f"h = MatMul(x, $w[8,{width}]) {body}".replace(" y =", f" {name} =")
    return build(f"(float[N,8] x) => (float[N,{width}] {name})", body)


def infer_tasks(model, **options):
    graph = load(model).graph
    arrays = {"x": X} | {key: options.pop(key) for key in ("labels", "groups") if key in options}
    reference = Evaluator(graph, from_arrays(arrays, graph.inputs), **options).reference
    return list(get_output_tasks(reference).values()), bool(reference.unresolved_outputs)


@pytest.mark.parametrize(
    ("head", "tasks", "needs_statement"),
    [
        ((3,), CLASSES + VALUES, True),
        ((1,), ["regression", "classification"], True),
        ((64,), ["embedding", *CLASSES, *VALUES], True),
        ((12, "y = Identity(h)", "logits"), CLASSES, False),
        ((12, "y = Softmax(h)"), ["classification"], False),
        ((12, "y = LogSoftmax(h)"), ["classification"], False),
        ((12, "e = Exp(h) a = Constant<value_ints=[1]>() s = ReduceL1(e, a) y = Div(e, s)"), ["classification"], False),
        ((12, "y = Sigmoid(h)"), ["multilabel", "classification", "regression"], False),
        ((1, "y = Sigmoid(h)", "probability"), ["classification"], False),
        ((4, "s = Sigmoid(h) y = Mul(s, $scale[4])"), VALUES, False),
        ((3, "y = Tanh(h)"), VALUES, False),
        ((64, "y = LpNormalization(h)"), ["embedding"], False),
        ((64, "y = Identity(h)", "features"), ["embedding"], False),
        ((10, "y = Identity(h)", "landmarks"), ["keypoints"], False),
    ],
)
def test_the_tasks_of_a_vector_follow_from_its_operators_and_name(head, tasks, needs_statement):
    assert infer_tasks(build_head(*head)) == ([tasks], needs_statement)


@pytest.mark.parametrize(
    ("name", "shape", "options", "tasks"),
    [
        ("y", (1000,), {}, ["classification"]),
        ("y", (12, 8), {"last_op": "Softmax"}, ["ctc", "tokens"]),
        ("y", (1, 16, 16), {}, ["segmentation", "regression"]),
        ("y", (3, 16, 16), {"last_op": "Tanh"}, VALUES),
        ("y", (17, 16, 16), {}, ["keypoints", "segmentation"]),
        ("logits", (5, 16, 16), {}, ["segmentation"]),
        ("last_hidden_state", (9, 32), {"feeds": TEXT}, ["embedding"]),
        ("y", (9, 32), {"feeds": TEXT, "last_op": "LpNormalization"}, ["embedding"]),
        ("logits", (9, 5), {"feeds": TEXT}, ["tokens"]),
        ("image_embeddings", (8, 16, 16), {}, [None]),
    ],
)
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (20, -15), (0.1, 5)])
def test_the_tasks_do_not_depend_on_the_values(name, shape, options, tasks, scale, offset):
    reference = create_reference({name: scale * draw_normal(8, *shape) + offset}, **options)
    assert get_output_tasks(reference) == {name: tasks}


def test_labels_are_evidence_only_if_they_have_the_outputs_class_count():
    assert infer_tasks(build_head(3), labels=np.arange(40) % 3) == ([["classification"]], False)
    assert infer_tasks(build_head(64), labels=np.arange(40) % 3)[1]
    assert infer_tasks(build_head(1), labels=np.arange(40) % 5)[1]


@pytest.mark.parametrize(
    ("config", "tasks"),
    [
        ({"architectures": ["BertForSequenceClassification"]}, ["classification"]),
        ({"architectures": ["ViTForImageClassification"], "problem_type": "multi_label_classification"}, CLASSES[1:]),
        ({"architectures": ["BertForSequenceClassification"], "problem_type": "regression"}, VALUES),
        ({"problem_type": "regression"}, CLASSES),
        ([1], CLASSES),
    ],
)
def test_a_transformers_config_beside_the_model_declares_the_task(tmp_path, config, tasks):
    (tmp_path / "onnx").mkdir()
    onnx.save(build_head(3, name="logits"), tmp_path / "onnx" / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert infer_tasks(tmp_path / "onnx" / "model.onnx") == ([tasks], False)


def test_a_speech_encoder_is_held_at_each_position_and_a_vocoder_as_a_waveform():
    signature = "(float[N,4,T] mel) => (float[N,?,?] {})"
    encoder = build(signature.format("last_hidden_state"), "last_hidden_state = Transpose<perm=[0,2,1]>(mel)")
    reversed_in_time = build(
        signature.format("last_hidden_state"),
        "indices = Constant<value_ints=[5,4,3,2,1,0]>() flipped = Gather<axis=2>(mel, indices)"
        " last_hidden_state = Transpose<perm=[0,2,1]>(flipped)",
    )
    samples = from_arrays({"mel": draw_normal(20, 4, 6)}, load(encoder).graph.inputs)
    drop = planc.evaluate(reversed_in_time, samples, against=encoder).drop
    assert (drop.score, drop.drop) == ("relative error at each position", 1)
    vocoder = build(signature.format("y"), "h = ConvTranspose<strides=[16]>(mel, $w[4,1,16]) y = Tanh(h)")
    assert planc.evaluate(vocoder, samples, against=vocoder).drop.score == "the signal power"


@pytest.mark.parametrize("task", [None, "classification", {"logits": "classification", "y": "regression"}])
def test_a_number_beside_class_scores_counts_unless_it_is_ignored(task):
    outputs = {"logits": 5 * draw_normal(50, 4), "y": 30 + draw_normal(50, 1)}
    agreement = compute_agreement(create_reference(outputs, task=task), outputs["logits"], np.full((50, 1), 30.0))
    assert (agreement.worst.output, agreement.worst.drop > 0.9) == ("y", True)
    assert (
        compute_agreement(
            create_reference(outputs, task={"y": "ignore"}), outputs["logits"], outputs["y"] * np.nan
        ).worst.drop
        == 0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": {"z": "ignore"}}, "has no output 'z'\n  Nearest: 'y'"),
        ({"task": {"y": "ignore"}}, "ignores every output"),
        ({"task": "classification", "score": "mrr"}, "'mrr' is no score of the tasks .*\n  Use one of top1,"),
        ({"task": "detection"}, "no known layout of boxes\n  For a raw detector head, pass --decode"),
        ({"task": "ranking"}, 'has no groups, and the task "ranking"'),
        ({"task": "ctc"}, 'These tasks fit: "classification", "multilabel", "regression". Or'),
    ],
)
def test_a_task_or_score_that_cannot_apply_is_an_error(options, message):
    with pytest.raises(InputError, match=message):
        infer_tasks(build_head(1), **options)


def test_a_limit_on_class_scores_or_plain_numbers_needs_the_task_and_each_offered_line_works():
    model, plan = build_head(3), {"version": 1, "max_drop": 0.02}
    with pytest.raises(InputError, match="task: is needed") as error:
        planc.apply(plan, model, data={"x": X})
    lines = error.value.fix.removeprefix("Add the line that applies to the plan: ").removesuffix(".").split(" or ")
    results = [planc.apply(plan | json.loads(f"{{{line}}}"), model, data={"x": X}) for line in lines]
    assert [result.agreement.task for result in results] == CLASSES + VALUES
    assert len(planc.apply({"version": 1}, model, data={"x": X}).agreement.others) == 2


def test_the_default_limit_holds_under_class_scores_and_plain_numbers():
    result = planc.apply(
        {"version": 1, "allocation": {"kind": "fastest"}, "use": ["int8"]}, build_head(3), data={"x": X}
    )
    assert {each.task for each in (result.agreement, *result.agreement.others)} == {*CLASSES, *VALUES}
    assert "Stating it may buy speed" in result.text()


def test_a_limit_holds_under_each_close_task_and_says_so():
    result = planc.apply({"version": 1, "max_drop": 0.02}, build_head(12, name="logits"), data={"x": X})
    assert [result.agreement.task, result.agreement.others[-1].task] == CLASSES
    assert 'Stating it may buy speed: "task": "classification".' in result.text()


@pytest.mark.parametrize(
    ("head", "task", "sentence"),
    [
        ((12, "y = Softmax(h)"), "classification", "samples."),
        ((12, "y = Identity(h)", "logits"), "classification", "it may also be multilabel."),
        ((3,), None, "State the task of 'y': classification or multilabel or regression."),
    ],
)
def test_init_writes_the_task_or_asks_for_it(head, task, sentence):
    plan = planc.init(build_head(*head))
    assert (plan.task, plan.description.endswith(sentence)) == (task, True)
