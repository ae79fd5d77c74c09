"""What the report holds for an empty dataset and for a large one."""

import re

from support.commands import command
from support.report_page import Page
from support.synthetic_dataset import synthetic_dataset, turns

from llenvs_ray.report import page


def test_an_empty_dataset_has_a_report(tmp_path):
    with synthetic_dataset(tmp_path):
        command("report", tmp_path / "out", "--output", tmp_path / "page.html")
    assert "The dataset has no rollouts" in Page((tmp_path / "page.html").read_text()).text[None]


def test_past_its_budget_the_report_samples_transcripts_and_keeps_the_findings(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_TRANSCRIPT_BYTES", 100_000)
    with synthetic_dataset(tmp_path, tasks=2) as author:
        for number in range(20):
            for state in author.trajectory(f"r{number}", turns("fine", f"step of {number}", "last"), task=number):
                for index in range(8):
                    author.branch(state, index, turns("<" * 999), float(number != 17 or state.step < 2))
    command("report", tmp_path / "out")
    shown = Page(html := (tmp_path / "out/report.html").read_text())
    assert len(html) < 120_000 and re.search(r"sampled: \d+ of 500 rollouts", shown.text["rollouts"])
    assert "step of 17" in shown.text["drops"] and "r17-1-0" in shown.text["rollouts"]
    assert "replay 480 0 0" in shown.text["restores"]


def test_markup_and_terminal_escapes_in_a_rollout_are_written_as_text(tmp_path):
    text = "</pre><script>alert()</script>\x1b[31m{{ 7 * 7 }}"
    with synthetic_dataset(tmp_path, rollouts_per_state=1) as author:
        (state,) = author.trajectory("r", turns(text), verifier_output=text)
        author.branch(state, 0, turns(text), None, error="internal", error_message=text)
    command("report", tmp_path / "out")
    shown, visible = Page((tmp_path / "out/report.html").read_text()), text.replace("\x1b", "\N{SYMBOL FOR ESCAPE}")
    assert all(visible in shown.text[section] for section in ("rollouts", "errors", "unvalued"))
    assert "script" not in dict(shown.tags)
