"""The sweep on a real Ray cluster, which the test starts on loopback."""

import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

from planc.sweep import findings, steps
from planc.sweep.cluster import RayRunner
from planc.sweep.jobs import Job, JobError
from planc.sweep.run import run_sweep
from tests.sweep import faults

pytestmark = pytest.mark.skipif(find_spec("ray") is None, reason="needs the extra ray")
# One for all clusters, since a process keeps the first token that Ray has read.
TOKEN = secrets.token_hex(32)


@pytest.fixture
def cluster(monkeypatch):
    with tempfile.TemporaryDirectory(prefix="ray") as home, socket.socket() as probe:
        # Without this file, Ray asks the cloud providers' metadata services where it runs, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        monkeypatch.setenv("HOME", home)
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system, this keeps Ray on loopback.
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        monkeypatch.setenv("PYTHONUNBUFFERED", "1")
        monkeypatch.setenv("TMPDIR", home)
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block", f"--port={port}"]
        command += ["--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats"]
        command += ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=100000000", f"--temp-dir={home}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as head:
            try:
                assert any("Ray runtime started" in line for line in head.stdout)
                yield f"127.0.0.1:{port}"
            finally:
                head.terminate()
                head.communicate(timeout=60)


def test_ray_gives_the_local_results_without_a_shared_disk_and_survives_a_kill(study, cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "find_spec", lambda name: None)
    sweep = study | {"grid": {"allocation.ratio": [0.25], "criterion": ["l1", "senpis_faster", "weight"]}}
    local = run_sweep(sweep, tmp_path / "local", workers=1, timing=False)
    monkeypatch.setattr(steps, "prune", faults.prune_elsewhere)

    killed, *others = run_sweep(sweep, tmp_path / "ray", ray=cluster, timing=False).trials

    assert "Ray worker was lost" in killed.error
    assert [trial.scores for trial in others] == [trial.scores for trial in local.trials[1:]]
    assert [trial.model.read_bytes() for trial in others] == [trial.model.read_bytes() for trial in local.trials[1:]]


def test_a_worker_that_has_trained_ends_and_other_code_is_refused(cluster, tmp_path, monkeypatch):
    with closing(RayRunner(cluster, 1, 1)) as runner:
        first, second = (runner.run(Job(faults.process, {}, {}, trains=True), tmp_path)["id"] for _ in range(2))
        assert first != second
        monkeypatch.setattr("planc.sweep.cluster.code_digest", lambda: "another")
        with pytest.raises(JobError, match="another planc"):
            runner.run(Job(faults.process, {}, {}), tmp_path)
