"""The manual's Python examples and its first job run as they are written."""

from pathlib import Path

import pytest
from support.jobs import JobRun
from support.manual import PAGES, blocks, shell_lines
from support.model_server import steps_taken
from support.paths import ROOT, STARTER
from support.service import Service
from typer.testing import CliRunner

from llenvs_ray.cli.app import app

PYTHON, FIRST_JOB = ROOT / "docs/python.md", ROOT / "docs/first-job.md"
README, TRAINING = ROOT / "README.md", ROOT / "docs/training.md"


def test_the_python_page_runs_and_its_judge_scores(monkeypatch, capsys, model_server):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("JUDGE_URL", model_server.policy["base_url"])
    model_server.respond = lambda _: "8"
    names = {"__name__": "__main__"}
    exec("\n".join(blocks(PYTHON, "python")), names)
    for name in ("env", "right", "wrong"):
        names[name].close()
    assert capsys.readouterr().out.endswith("\n0.0 0.8 0.4\n")
    (request,) = model_server.requests
    assert "assistant: SUBMIT" in request["messages"][1]["content"]


def test_the_first_job_runs_and_the_other_pages_read_its_dataset(tmp_path, monkeypatch, capsys, model_server):
    solution = (STARTER / "tasks/broken-backup/solution/solve.sh").read_text()
    model_server.models = ["my-model"]
    model_server.respond = lambda request: "SUBMIT" if steps_taken(request) else f"```bash\n{solution}```"
    (text,) = blocks(FIRST_JOB, "yaml")
    job = JobRun(tmp_path, [], {})
    monkeypatch.chdir(tmp_path)
    for words in shell_lines(FIRST_JOB):
        match words:
            case ["cd", folder]:
                monkeypatch.chdir(folder)
                Path("model.yaml").write_text(text.replace("http://localhost:8000/v1", model_server.url))
            case ["llenvs-ray", "run", job.path]:
                assert "9 rollouts, 0 errors" in job.run()
            case ["llenvs-ray", *arguments]:
                assert (done := CliRunner().invoke(app, arguments)).exit_code == 0, done.output
            case _:
                pytest.fail(f"Cannot run {words}")
    assert Path("runs/first/report.html").is_file() and Path("passed.parquet").is_file()

    Path("runs/demo").symlink_to("first")
    for page in PAGES:
        if page not in (PYTHON, README, TRAINING):
            exec("\n".join(blocks(page, "python")), {"__name__": "__main__"})
    assert "step 0: 1.0 from 4 rollouts\nstep 1: 1.0 from 4 rollouts\n" in capsys.readouterr().out


def test_the_pages_on_training_run_against_a_service(tmp_path, monkeypatch, capsys, model_server):
    model_server.respond = lambda request: "SUBMIT" if steps_taken(request) else "ls"
    monkeypatch.chdir(tmp_path)
    Path("tasks").symlink_to(STARTER / "tasks")
    service = Service(tmp_path, [], {})
    service.path, service.output = tmp_path / "train.yaml", tmp_path / "runs/train"
    service.path.write_text(blocks(TRAINING, "yaml")[0].replace("http://localhost:8000/v1", model_server.url))
    with service:
        exec("\n".join(blocks(README, "python") + blocks(TRAINING, "python")), {"__name__": "__main__"})
    assert capsys.readouterr().out.endswith("\n0.0\n[0.0, 0.0]\n") and len(service.table("rollouts", status="ok")) == 39
