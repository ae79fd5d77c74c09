"""The manual's Python examples and its first job run as they are written."""

from pathlib import Path

import pytest
from support.jobs import JobRun
from support.manual import PAGES, blocks, shell_lines
from support.model_server import steps_taken
from support.paths import ROOT, STARTER
from typer.testing import CliRunner

from llenvs_ray.cli.app import app

PYTHON, FIRST_JOB = ROOT / "docs/python.md", ROOT / "docs/first-job.md"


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
        if page != PYTHON:
            exec("\n".join(blocks(page, "python")), {"__name__": "__main__"})
    assert "step 0: 1.0 from 4 rollouts\nstep 1: 1.0 from 4 rollouts\n" in capsys.readouterr().out
