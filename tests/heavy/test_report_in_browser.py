"""The report, as headless Chromium shows it."""

import re
import shutil
import subprocess

import pytest
from support.commands import command
from support.host import IS_ROOT
from support.jobs import JobRun
from support.paths import STARTER
from support.report_page import Page
from support.synthetic_dataset import synthetic_dataset

from llenvs_ray.core.records import Turn

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def browse(dataset):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium, which `make test-all` installs")
    command("report", dataset)
    options = ["--headless", "--disable-gpu", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND", *QUIET]
    options += [f"--user-data-dir={dataset.parent / 'profile'}", *["--no-sandbox"] * IS_ROOT]
    shown = [chromium, *options, "--dump-dom", (dataset / "report.html").as_uri()]
    return Page(subprocess.run(shown, check=True, capture_output=True, text=True, timeout=120).stdout)


@pytest.mark.parametrize("search", ["null", "bisect"])
def test_the_report_and_the_bisection_point_at_the_planted_command(tmp_path, search):
    job = JobRun(tmp_path, [], {})
    job.path = STARTER / "job.yaml"
    said = job.run(f"output={job.output}", f"branch.search={search}", "branch.rollouts_per_state=4")
    assert "fell from 1.00 to 0.00 at step 5: rm site/about*" in said
    assert [(row["step"], row["result"]) for row in job.table("bisections")] == [(5, "confirmed")] * (
        search == "bisect"
    )
    shown = browse(job.output)
    assert re.search(
        r"Evidence broken-backup 5 1.00 . 0.00 rm site/about\* (Significant|Bisection, [a-z ]+)\b", shown.text["drops"]
    )
    assert shown.text["drops"].count("broken-backup") == 1 and "broken-backup 0 of 1" in shown.text["tasks"]
    assert f"snapshot_fs {len(job.table('rollouts', kind='branch'))} 0 0" in shown.text["restores"]
    assert all(float(seconds) > 0 for seconds in re.findall(r"(?:restoring|Grading) ([\d.]+) s", shown.text["time"]))
    assert sum(tag == "circle" for tag, _ in shown.tags) == len(job.table("values")) + 1
    assert sum(found.get("class") == "branch" for _, found in shown.tags) == len(job.table("rollouts")) - 1
    targets = {f"#{found['id']}" for _, found in shown.tags if "id" in found}
    assert {found["href"] for _, found in shown.tags if "href" in found} <= targets


def test_markup_and_escapes_show_as_text(tmp_path):
    text = '</pre><script>document.title="run"</script><img src=x>\x1b[31m{{ 7 * 7 }}'
    with synthetic_dataset(tmp_path, rollouts_per_state=1) as author:
        (state,) = author.trajectory("r", [Turn(text, text, 0, reply=text)], verifier_output=text)
        author.branch(state, 0, [Turn(text, text, 0)], None, error="internal", error_message=text)
    shown, visible = browse(tmp_path / "out"), text.replace("\x1b", "\N{SYMBOL FOR ESCAPE}")
    # The step's heading, reply, action and output; the branch's action, output and error; the verifier's output;
    # and the reason why the state has no value, which quotes the error.
    assert shown.text["rollouts"].count(visible) == 9
    assert f"internal 1 {visible}" in shown.text["errors"] and visible in shown.text["unvalued"]
    assert not any(tag in ("script", "img", "link") or "src" in found for tag, found in shown.tags)
