"""The summary, `status` and the report show what makes a value missing or doubtful."""

import io
import json
import tarfile
from pathlib import Path

import pytest
from rich.console import Console
from support.commands import command
from support.report_page import Page
from support.synthetic_dataset import synthetic_dataset, turns

from llenvs_ray.cli.progress import Display
from llenvs_ray.cli.summary import show_summary
from llenvs_ray.core.records import ModelCall, Turn
from llenvs_ray.core.states import Restore
from llenvs_ray.jobs.progress import Progress
from llenvs_ray.report import health


def displays(out):
    """The summary, `status` and the report's text."""
    console = Console(file=io.StringIO(), width=200, markup=False)
    show_summary(console, out, health.health_of(out), counts_unfaithful=False)
    command("report", out)
    page = Page((out / "report.html").read_text())
    return console.file.getvalue(), command("status", out), " ".join(page.text.values())


def said(reply, finish_reason="stop", **more):
    return Turn(reply, "", 0, reply=reply, calls=(ModelCall(finish_reason=finish_reason),), **more)


def test_states_without_a_value_are_shown_with_their_reasons_and_remedies(tmp_path):
    failed = {"reward": None, "stop_reason": "error"}
    with synthetic_dataset(tmp_path, rollouts_per_state=4, restore="replay") as author:
        sound, doubtful, lost, spent, _pending = author.trajectory("r", turns("a", "b", "c", "d", "e"))
        for index in range(4):
            author.branch(sound, index, turns("x"))
            unclear = failed | {"error": "verifier_failed", "error_message": "It <hung>.\x1b", "blame": "unclear"}
            author.branch(doubtful, index, turns("x"), **unclear if index else {})
            differs = {"error": "restore_unfaithful", "error_message": "/stamp differs", "blame": "machine"}
            author.branch(lost, index, [], restore=Restore("replay", False), **failed | differs)
            author.branch(spent, index, [], error="never_acted", error_message="No time.", **failed)
    for text in displays(tmp_path / "out"):
        assert text.count("1 of 4 states") == 3 and "\x1b" not in text
        assert "3 of 4 rollouts failed" in text and "It <hung>." in text and "/stamp differs" in text
        for remedy in ("branch.restore: auto", "CRIU", "environment.runtimes", "count_unfaithful", "fresh_budget"):
            assert remedy in text
    found = json.loads(command("status", tmp_path / "out", "--json"))["without_value"]
    assert {cause: [state["step"] for state in each["states"]] for cause, each in found.items()} == {
        "unclear_errors": [1],
        "restore_unfaithful": [2],
        "never_acted": [3],
    }


def test_stop_reasons_idle_steps_and_identical_siblings_are_shown(tmp_path):
    def call(number):
        action = json.dumps([{"id": f"c{number}", "name": "submit", "arguments": {}}])
        return Turn(action, "", None, action_type="tool_calls", calls=(ModelCall(),))

    with synthetic_dataset(tmp_path, rollouts_per_state=3) as author:
        cut, varied, scripted_alike, called = author.trajectory("r", turns("a", "b", "c", "d"))
        for index in range(3):
            author.branch(cut, index, [said("hm", "length", invalid_action=True)] * 2, 0.0, stop_reason="max_steps")
            author.branch(varied, index, [said("ls"), said(f"echo {index}", late=not index)])
            author.branch(scripted_alike, index, turns("same"))
            author.branch(called, index, [call(index)])
    for text in displays(tmp_path / "out"):
        assert "max_steps 3" in text and "submitted 10" in text
        assert "invalid: length 6" in text and "late: stop 1" in text
        assert "6 of 9 rollouts have the very same replies" in text and "o value" not in text
    found = json.loads(command("status", tmp_path / "out", "--json"))
    assert found["siblings"] == {"compared": 9, "identical": 6, "uniform_states": 2, "is_sample": False}
    assert (found["steps"], found["ran_nothing"]) == (22, {"invalid: length": 6, "late: stop": 1})


def test_in_a_large_dataset_whole_families_of_siblings_are_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(health, "MAX_COMPARED", 30)
    with synthetic_dataset(tmp_path, rollouts_per_state=3) as author:
        for state in author.trajectory("r", turns(*"a" * 30)):
            for index in range(3):
                author.branch(state, index, [said("same")])
    found = health.health_of(tmp_path / "out").siblings
    assert (
        found.is_sample and 0 < found.compared <= 60 and found.identical == found.compared == 3 * found.uniform_states
    )


def test_a_dataset_of_format_1_is_shown(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "data/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert all("submitted 5" in text for text in displays(tmp_path / "out"))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_display_names_the_images_that_are_being_built(is_terminal):
    console = Console(file=io.StringIO(), width=200, markup=False, force_terminal=is_terminal)
    with Display(console) as display:
        display.progress(Progress(building=["[/one]", "two"]))
        display._bar.refresh()
    assert "building the images of [/one] and two" in console.file.getvalue()
