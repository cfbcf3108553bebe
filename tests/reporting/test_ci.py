"""The workflow, the hooks and shell completion that users are given."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import yaml

import planc
from tests.support import chain

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="bash is not on PATH")


@needs_bash
def test_the_workflow_reports_and_then_fails_on_drift(tmp_path):
    workflow = yaml.safe_load((ROOT / "examples/ci/pruning.yml").read_text())
    plan, model, golden = (tmp_path / workflow["env"][key] for key in ("PLAN", "MODEL", "GOLDEN"))
    plan.parent.mkdir()
    plan.write_text('{"version": 1, "layers": {"c1": {"keep": 4}}}')
    onnx.save(chain(8, 4), model)
    planc.check({"version": 1}, model, golden, update=True)
    steps = [step["run"] for step in workflow["jobs"]["prune"]["steps"] if step.get("run", "").startswith("planc")]
    environment = os.environ | workflow["env"] | {"PATH": PATH, "GITHUB_STEP_SUMMARY": "summary.md"}
    results = [subprocess.run(["bash", "-ec", step], cwd=tmp_path, env=environment).returncode for step in steps]
    assert results == [0, 0, 1]
    assert "| `c1` | `Conv` | 4/8 |" in (tmp_path / "summary.md").read_text()
    assert (tmp_path / "report.html").exists()


def test_the_validate_hook_takes_plans_and_no_other_json():
    hooks = {hook["id"]: hook for hook in yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())}
    plans = ["plan.json", "models/small.plan.json", "plans/half.json", "ml/plans/a/b.json"]
    others = ["package.json", "floorplan.json", "floorplans/a.json", "plans/README.md"]
    assert [name for name in plans + others if re.search(hooks["planc-validate"]["files"], name)] == plans


@pytest.mark.parametrize(
    ("line", "offered"),
    [("planc rep", ["report"]), ("planc report m.onnx --format ", ["table", "json", "csv", "markdown", "html"])],
)
def test_completion(line, offered, tmp_path):
    variables = {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line))}
    variables["_ARGCOMPLETE_STDOUT_FILENAME"] = str(tmp_path / "words")
    subprocess.run([sys.executable, "-m", "planc"], env=os.environ | variables, check=True)
    assert (tmp_path / "words").read_text().split() == offered
