import json

import onnx
import pytest

from planc.cli import main
from planc.measure import timing


@pytest.fixture
def model(tmp_path):
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[n, w] x) => (float[n, w] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    return str(tmp_path / "m.onnx")


def test_the_command_reports_every_model(model, capsys):
    assert main(["bench", model, model, "--shape", "1,4", "--seconds", "0", "--format", "json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [(one["model"], one["rounds"]) for one in result["models"]] == [(model, timing.MIN_ROUNDS)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "--shape x="), (["--provider", "CPU"], "CPUExecutionProvider"), (["--seconds", "nan"], "--seconds")],
)
def test_bad_options_exit_2(model, capsys, options, message):
    assert main(["bench", model, *options]) == 2
    assert message in capsys.readouterr().err
