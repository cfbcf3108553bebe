"""--runner, through a local Python and through an sshd on the loopback interface."""

import ast
import gc
import io
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

import planc
from planc.base.errors import RunnerError
from planc.cli import main
from planc.graph.load import load
from planc.graph.trace import trace_at
from planc.measure.kernels import time_layers
from planc.runtime import bootstrap, connection
from planc.runtime.device.messages import encode_message, read_message
from planc.runtime.runner import open_runner
from planc.runtime.session import RunError, Session
from tests.support import build, chain, pictures

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and a shell")
PYTHON = shlex.quote(sys.executable)
FEEDS = pictures(2, (8, 8))
SSHD = shutil.which("sshd", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))


def get_process(runner):
    return runner._connection._channel.process


def create_stub_command(directory, session_code):
    """Return a command whose onnxruntime runs `session_code` when it loads a model."""
    (directory / "onnxruntime.py").write_text(
        "import os, time, unittest.mock\n"
        "__version__ = '0'\n"
        "get_available_providers = lambda: ['CPUExecutionProvider']\n"
        "SessionOptions = disable_telemetry_events = set_default_logger_severity = unittest.mock.Mock()\n"
        f"def InferenceSession(*arguments, **options):\n    {session_code}\n"
    )
    return f"env PYTHONPATH={directory} {PYTHON}"


@pytest.fixture
def ssh_command(tmp_path):
    if not (SSHD and shutil.which("ssh")) or (os.geteuid() == 0 and not Path("/run/sshd").is_dir()):
        pytest.skip("needs OpenSSH, and as root the directory /run/sshd")
    for name in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    (tmp_path / "known_hosts").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host_key.pub').read_text()}")
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host_key\nAuthorizedKeysFile {tmp_path}/user_key.pub\n"
        "PidFile none\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f"SetEnv HOME={tmp_path}/device TMPDIR={tmp_path}/device\n"
    )
    (tmp_path / "ssh_config").write_text(
        f"Host device\nHostName 127.0.0.1\nPort {port}\nIdentityFile {tmp_path}/user_key\nIdentitiesOnly yes\n"
        f"IdentityAgent none\nUserKnownHostsFile {tmp_path}/known_hosts\nBatchMode yes\n"
    )
    (tmp_path / "device").mkdir()
    with subprocess.Popen([SSHD, "-D", "-e", "-f", tmp_path / "sshd_config"], stderr=subprocess.PIPE) as server:
        try:
            assert b"Server listening" in server.stderr.readline()
            yield f"ssh -F {tmp_path}/ssh_config device {PYTHON}"
        finally:
            server.terminate()


@pytest.mark.parametrize("target", [None, "openvino"])
def test_scoring_timing_and_profiling_over_ssh_leave_nothing_on_the_device(ssh_command, target, tmp_path):
    onnx.save(chain(32, 4), path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    with open_runner(target, command=ssh_command) as runner:
        assert runner.identity == open_runner(target).identity
        np.testing.assert_allclose(runner.run(path, FEEDS), Session(path).run(FEEDS), atol=1e-4)
        rounds = runner.measure_latency([runner.load_for_timing(path)] * 2, [FEEDS] * 2, 0, 3)
        assert np.shape(rounds.seconds) == (3, 2)
        assert set(time_layers(trace_at(load(path).graph, None), runner).layers) == {"c1", "c2"}
    assert get_process(runner).returncode == 0
    assert list((tmp_path / "device").iterdir()) == []


def test_apply_scores_and_runs_its_result_on_the_device(ssh_command, tmp_path, monkeypatch):
    operations, call = [], connection.Connection.call

    def record_call(self, operation, *arguments, **options):
        operations.append(operation)
        return call(self, operation, *arguments, **options)

    monkeypatch.setattr(connection.Connection, "call", record_call)
    plan = {"version": 1, "allocation": {"kind": "uniform", "ratio": 0.25}, "align": 1, "task": "regression"}
    local, remote = (
        planc.apply(plan, chain(16, 4), data=pictures(64, (8, 8)), runner=command, cache=False)
        for command in (None, ssh_command)
    )
    assert remote.agreement.drop == pytest.approx(local.agreement.drop, rel=1e-3)
    assert operations.count("load_model") >= 3  # The original, the result, and the final run.
    assert list((tmp_path / "device").iterdir()) == []


def test_ssh_survives_ctrl_c_and_a_lost_connection_is_no_run_error(ssh_command):
    with open_runner(command=ssh_command) as runner:
        model = runner.load_model(chain(4))
        get_process(runner).send_signal(signal.SIGINT)
        assert model.run(FEEDS)[0].shape == (2, 4, 8, 8)
        get_process(runner).kill()
        for _ in range(2):
            with pytest.raises(RunnerError, match="the connection was lost") as raised:
                model.run(FEEDS)
            assert not isinstance(raised.value, RunError)


def test_the_connection_outlives_a_rejected_model_and_an_interrupted_call(request):
    # A test run that was started in the background inherits an ignored SIGINT.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    with open_runner(command=f"sh -c 'echo Welcome; exec \"$@\"' sh {PYTHON}") as runner:
        with pytest.raises(RunError, match="ONNX Runtime cannot load it"):
            runner.load_model(build("(float[1] x) => (float[1] y)", "y = custom.Unknown(x)"))
        model = runner.load_for_timing(chain(4))
        threading.Timer(0.05, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            runner.measure_latency([model], [FEEDS], 0.5, 1)
        np.testing.assert_array_equal(model.run(FEEDS), Session(chain(4)).run(FEEDS))


def test_the_worker_frees_a_model_with_its_last_reference():
    with open_runner(command=PYTHON) as runner:
        model_id = runner.load_model(chain(4)).runtime_model.model_id
        gc.collect()
        with pytest.raises(RunnerError, match="KeyError"):
            runner._connection.call("run_model", {"model_id": model_id, "feeds": FEEDS, "outputs": None})


@pytest.mark.parametrize(
    ("session_code", "message"),
    [
        ("time.sleep(600)", "no response within the timeout"),
        ("while True: pass", "did not finish within"),
        ("os.write(2, b'Illegal instruction'); os._exit(132)", r"lost \(exit status 132\).*Illegal instruction"),
    ],
)
def test_a_worker_that_hangs_or_crashes_is_reported_and_ended(session_code, message, tmp_path, monkeypatch):
    with open_runner(command=create_stub_command(tmp_path, session_code)) as runner:
        # Shortened only now, so that a slow start cannot fail the test.
        is_busy = session_code.startswith("while")
        monkeypatch.setattr(connection, "BUSY_TIMEOUT_FACTOR", 0.01 if is_busy else 30)
        runner._connection._timeout_seconds = 0.5 if session_code.startswith("time") else 60
        with pytest.raises(RunnerError, match=message):
            runner.load_model(chain(4))
        assert get_process(runner).poll() is not None


def test_a_busy_worker_sends_heartbeats(monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEATS_PER_TIMEOUT", 1200)
    with open_runner(command=PYTHON) as runner:
        model = runner.load_for_timing(chain(4))
        runner._connection._timeout_seconds = 1
        assert runner.measure_latency([model], [FEEDS], 1.5, 1).seconds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--runner", "true"], "did not start a Python worker"),
        (["--runner", "no-such-program"], "there is no executable 'no-such-program'"),
        (["--runner", ""], "is empty"),
        (["--runner", f"{PYTHON} -S -E"], "has no numpy"),
        (["--runner", PYTHON, "--target", "tensorrt"], "has no provider TensorrtExecutionProvider"),
    ],
)
def test_an_unusable_runner_exits_2_with_the_cause(options, message, tmp_path, capsys):
    onnx.save(chain(4), tmp_path / "m.onnx")
    assert main(["bench", str(tmp_path / "m.onnx"), *options]) == 2
    assert message in capsys.readouterr().err


def test_a_runner_without_the_runtime_names_the_package(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ModuleNotFoundError('absent')")
    with pytest.raises(planc.InputError, match=r"(?s)cannot import onnxruntime.*pip install onnxruntime"):
        open_runner(command=f"env PYTHONPATH={tmp_path} {PYTHON}")


@pytest.mark.parametrize(
    ("machine", "target", "message"),
    [
        ("aarch64", "onnxruntime-x86", "is aarch64, but the target onnxruntime-x86 needs x86"),
        ("armv7l", None, "is armv7l, for which there is no target"),
    ],
)
def test_a_runner_of_another_architecture_is_refused(machine, target, message, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import platform\nplatform.machine = lambda: {machine!r}")
    with pytest.raises(planc.InputError, match=message):
        open_runner(target, command=create_stub_command(tmp_path, "pass"))


def test_messages_keep_every_kind_of_output():
    arrays = [np.array(1.5, np.float16), np.zeros((0, 3), np.int64), np.eye(3, dtype=bool).T, np.array([["é"]], object)]
    others = [{1: 0.5}, {"bytes": b"\n\0"}, None]
    decoded = read_message(io.BytesIO(b"".join(encode_message([arrays, others]))).read)
    assert decoded[1] == others
    for actual, expected in zip(decoded[0], arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_the_workers_modules_need_only_python_3_8_numpy_and_a_runtime():
    allowed = {*sys.stdlib_module_names, "numpy", "onnxruntime", "openvino"}
    for name in bootstrap.MODULES:
        source = (Path(planc.__file__).parents[1] / f"{name.replace('.', '/')}.py").read_text()
        for node in ast.walk(ast.parse(source, feature_version=bootstrap.MIN_PYTHON_VERSION)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", node.names[0].name)
                assert module in (*bootstrap.MODULES, "planc.runtime.device") or module.split(".")[0] in allowed
