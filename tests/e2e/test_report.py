"""The report, as headless Chromium shows it."""

import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from imagined import imagined, turns
from support import IS_ROOT, STARTER, JobRun

from e2e.test_exports import command
from llenvs_ray.core.records import Turn
from llenvs_ray.report import page

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


class Page(HTMLParser):
    """The text of each section, and every tag."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self._section = [], {None: ""}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._section = dict(attributes)["id"] if tag == "section" else self._section
        self.handle_data(" ")

    def handle_data(self, data):
        self.text[self._section] = re.sub(r"\s+", " ", self.text.get(self._section, "") + data)


def browse(dataset):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium, which `make test-all` installs")
    command("report", dataset)
    options = ["--headless", "--disable-gpu", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND", *QUIET]
    options += [f"--user-data-dir={dataset.parent / 'profile'}", *["--no-sandbox"] * IS_ROOT]
    shown = [chromium, *options, "--dump-dom", (dataset / "report.html").as_uri()]
    return Page(subprocess.run(shown, check=True, capture_output=True, text=True, timeout=120).stdout)


@pytest.mark.heavy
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


@pytest.mark.heavy
def test_markup_and_escapes_show_as_text(tmp_path):
    text = '</pre><script>document.title="run"</script><img src=x>\x1b[31m{{ 7 * 7 }}'
    with imagined(tmp_path, rollouts_per_state=1) as author:
        (state,) = author.trajectory("r", [Turn(text, text, 0, reply=text)], verifier_output=text)
        author.branch(state, 0, [Turn(text, text, 0)], None, error="internal", error_message=text)
    shown, visible = browse(tmp_path / "out"), text.replace("\x1b", "\N{SYMBOL FOR ESCAPE}")
    assert shown.text["rollouts"].count(visible) == 8 and f"internal 1 {visible}" in shown.text["errors"]
    assert not any(tag in ("script", "img", "link") or "src" in found for tag, found in shown.tags)


def test_an_empty_dataset_has_a_report(tmp_path):
    with imagined(tmp_path):
        command("report", tmp_path / "out", "--output", tmp_path / "page.html")
    assert "The dataset has no rollouts" in Page((tmp_path / "page.html").read_text()).text[None]


def test_past_its_budget_the_report_samples_transcripts_and_keeps_the_findings(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_BUDGET", 100_000)
    with imagined(tmp_path, tasks=2) as author:
        for number in range(20):
            for state in author.trajectory(f"r{number}", turns("fine", f"step of {number}", "last"), task=number):
                for index in range(8):
                    author.branch(state, index, turns("<" * 999), float(number != 17 or state.step < 2))
    command("report", tmp_path / "out")
    shown = Page(html := (tmp_path / "out/report.html").read_text())
    assert len(html) < 120_000 and re.search(r"sampled: \d+ of 500 rollouts", shown.text["rollouts"])
    assert "step of 17" in shown.text["drops"] and "r17-1-0" in shown.text["rollouts"]
    assert "replay 480 0 0" in shown.text["restores"]
