"""Telemetry, logging and install commands."""

import json
import logging
import os
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from planc.base import extras
from planc.cli import build_parser, main
from planc.runtime.imports import import_onnxruntime
from tests.support import chain

ROOT = Path(__file__).parents[2]


def run_python(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | variables
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)


@pytest.mark.parametrize(("variables", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_importing_planc_disables_telemetry_in_child_processes_unless_the_user_set_it(variables, expected):
    child_code = "import os; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    code = f"import planc, subprocess, sys; subprocess.run([sys.executable, '-c', {child_code!r}])"
    assert run_python(code, **variables).stdout.strip() == expected


@pytest.mark.skipif(find_spec("openvino") is None, reason="needs the extra openvino")
def test_openvino_is_imported_without_its_telemetry_package(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('The telemetry package was imported.')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from planc.runtime.imports import import_openvino;"
    assert "CPU" in run_python(f"{code} print(import_openvino().Core().available_devices)").stdout


def test_onnxruntime_logs_nothing_even_from_sessions_that_its_tools_create(capfd):
    model = chain(4)
    weight = model.graph.initializer[0]
    model.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    import_onnxruntime().InferenceSession(model.SerializeToString())
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("arguments", [["--verbose", "validate"], ["validate", "--verbose"]])
def test_verbose_writes_the_debug_log_to_stderr_for_one_command(arguments, capsys):
    plan_path = str(ROOT / "plans/half.json")
    assert main([*arguments, plan_path]) == 0
    verbose = capsys.readouterr()
    assert main(["validate", plan_path]) == 0
    quiet = capsys.readouterr()
    assert "DEBUG planc.cli: planc validate" in verbose.err
    assert (quiet.out, quiet.err) == (verbose.out, "")
    assert not logging.getLogger("planc").handlers


def test_a_handler_on_the_root_logger_does_not_repeat_records():
    arguments = ["planc", "validate", "--verbose", str(ROOT / "plans/half.json")]
    code = f"import logging, sys, planc.cli; logging.basicConfig(); sys.argv = {arguments}; planc.cli.start()"
    assert run_python(code).stderr.count("planc validate") == 1


def test_every_command_has_verbose():
    [subparsers] = build_parser()._subparsers._group_actions
    assert [name for name, parser in subparsers.choices.items() if "--verbose" not in parser.format_help()] == []


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "file:///my%20wheels/planc.whl", "archive_info": {}}, "/my wheels/planc.whl[text]"),
        ({"url": "file:///src", "vcs_info": {"vcs": "git", "commit_id": "c0"}}, "planc[text] @ git+file:///src@c0"),
        ({}, "./PATH_TO_PLANC[text]"),
    ],
)
def test_the_install_command_names_the_source_of_the_installation(origin, expected, tmp_path, monkeypatch):
    distribution = SimpleNamespace(read_text=lambda name: json.dumps(origin))
    monkeypatch.setattr(extras, "distributions", lambda name: [distribution])
    monkeypatch.setattr(extras, "__file__", str(tmp_path / "planc/base/extras.py"))
    assert shlex.split(extras.format_install_command("text"))[-1] == expected


def test_the_install_command_of_a_checkout_is_editable():
    assert shlex.split(extras.format_install_command("text"))[-2:] == ["-e", f"{ROOT}[text]"]
