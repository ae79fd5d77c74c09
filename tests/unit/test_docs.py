"""What the manual names exists, and its job reference matches the code."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer
import yaml
from jsonschema import Draft202012Validator
from support.files import write_files
from support.manual import PAGES, blocks, shell_lines
from support.paths import ROOT, STARTER

from llenvs_ray.cli.app import app
from llenvs_ray.core.config import Job
from llenvs_ray.core.jobfile import keys_of, load_job

JOBS = [STARTER / "job.yaml", *ROOT.glob("configs/*.yaml")]
SCHEMA = Draft202012Validator(json.loads((ROOT / "docs/job.schema.json").read_text()))
COMMANDS = typer.main.get_command(app).commands


def spans(page):
    return re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))


def test_the_job_files_load_and_fit_the_schema(tmp_path):
    texts = [*(job for page in PAGES for job in blocks(page, "yaml")), *(path.read_text() for path in JOBS)]
    assert len(texts) > len(JOBS)
    for text in texts:
        load_job(write_files(tmp_path, {"job.yaml": text}) / "job.yaml")
        SCHEMA.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "change",
    [
        {"sede": 1},
        {"branch": {"rollouts_per_state": 0}},
        {"policy": {"type": "openai"}},
        {"policy": {"type": "oracle", "noise": 2}},
        {"environment": {"params": {"dataset_path": []}}},
        {"environment": {"params": {"dataset_path": "a", "snapshot_options": {"locks": True}}}},
    ],
)
def test_the_schema_refuses_a_wrong_job(change):
    assert not SCHEMA.is_valid(yaml.safe_load(JOBS[0].read_text()) | change)


def test_the_reference_and_the_schema_are_those_of_the_models():
    for path, text in runpy.run_path(ROOT / "scripts/job_reference.py")["files"]().items():
        assert path.read_text() == text, f"{path.name} is stale. Run scripts/job_reference.py."
    page = (ROOT / "docs/job-file.md").read_text()
    assert {key for key in keys_of(Job) if f"| `{key.rpartition('.')[2]}` |" not in page} == {
        "policy.type",
        "branch.policy.type",
    }


def test_whole_commands_parse():
    comments = [line for path in JOBS for line in re.findall(r"# +(llenvs-ray .*)", path.read_text())]
    lines = [*(words for page in PAGES for words in shell_lines(page)), *map(shlex.split, comments)]
    ours = [words[1:] for words in lines if Path(words[0]).name == "llenvs-ray"]
    assert len(ours) > 10
    for name, *arguments in ours:
        given = COMMANDS[name].make_context(name, arguments).params
        load_job(JOBS[0], given.get("overrides") or ())


def test_the_commands_flags_and_keys_in_the_text_exist():
    targets, keys = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()), set(keys_of(Job))
    for page in PAGES:
        for words in [*map(str.split, spans(page)), *shell_lines(page)]:
            match words:
                case ["make", target, *_]:
                    assert target in targets, (page.name, words)
                case ["llenvs-ray", name, *rest] if name.isalpha():
                    flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts}
                    assert set(re.findall(r"--[a-z-]+", " ".join(rest))) <= {*flags, "--help"}, (page.name, words)
                case [first, *_] if re.fullmatch(
                    r"\w+(\.\w+)+(?<!\.py)(?<!\.sh)(?<!\.md)(?<!\.json)", key := first.rstrip(":")
                ):
                    assert key in keys or key.partition(".")[0] not in Job.model_fields, (page.name, key)


def test_every_command_and_every_page_is_listed():
    listed = re.findall(r"(?m)^\| \[?`llenvs-ray (\w+)", (ROOT / "docs/jobs.md").read_text())
    assert sorted(listed) == sorted(COMMANDS)
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in PAGES[0].read_text()] == []


def test_links_lead_to_a_page_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor and target.exists() else []
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            broken += [(page.name, path, anchor)] * (not target.exists() or anchor not in {"", *anchors})
    assert broken == []
