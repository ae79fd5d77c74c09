"""The exports of real jobs go into TRL's trainers unchanged, and the loss falls on the policy's own tokens."""

import json
import math
import os
import subprocess

import pytest
from support.commands import command
from support.jobs import JobRun
from support.model_server import ModelServer, completion, steps_taken
from support.paths import ROOT, TESTS
from support.tasks import passes_if, write_task

TOOLS = ROOT / ".tools/model"
COMMANDS = ["echo FIRST-$((6*7))", "touch /good", None]
GIVEN = ["touch /good", "touch /bad"]
KINDS = ("plain", "thinking", "tools")


def responder(kind):
    def respond(request):
        step = steps_taken(request)
        run, reply = COMMANDS[step], completion("")
        message = reply["choices"][0]["message"]
        if kind == "tools":
            name, arguments = ("execute_command", {"command": run}) if run else ("submit", {})
            function = {"name": name, "arguments": json.dumps(arguments)}
            message |= {"content": None, "tool_calls": [{"id": f"call0000{step}", "function": function}]}
        else:
            message["content"] = f"So.\n```bash\n{run or 'SUBMIT'}\n```"
        message |= {} if kind == "plain" else {"reasoning_content": f"Thought {step}."}
        return reply

    return respond


def as_qwen_writes(kind, run, step=None):
    """A given command has no step."""
    thought = "" if kind == "plain" or step is None else f"Thought {step}."
    if kind == "tools":
        call = {"name": "execute_command" if run else "submit", "arguments": {"command": run} if run else {}}
        said = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
    else:
        said = ("" if step is None else "So.\n") + f"```bash\n{run or 'SUBMIT'}\n```"
    return f"<think>\n{thought}\n</think>\n\n{said}<|im_end|>\n"


def run_checks(folder, *pairs, **variables):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(folder / "cache")}
    env = os.environ | offline | {"OMP_NUM_THREADS": "1"} | variables
    words = [word for check, export in pairs for word in (check, folder / export)]
    subprocess.run([TOOLS / "bin/python", TESTS / "support/trainer_checks.py", *words], env=env, check=True)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Gives what a check saw of an export."""
    if not (TOOLS / "trl-with-prm").exists():
        pytest.skip("needs the trainers that `make test-all` installs")
    folder = tmp_path_factory.mktemp("trained")
    task = write_task(folder / "t", passes_if("[ -f /good ]"))
    branch = {"states": [1], "rollouts_per_state": 4, "actions": {"taken": True, "given": GIVEN}}
    for kind in KINDS:
        (folder / kind).mkdir()
        with ModelServer() as server:
            server.respond = responder(kind)
            (job := JobRun(folder / kind, task, server.policy, {"tool_mode": kind == "tools"}, branch=branch)).run()
        for form in ("sft", "trl-preference", "trl-stepwise"):
            command("export", job.output, "--format", form, "--output", folder / kind / form)
    checks = [("sft", "sft"), ("dpo", "trl-preference"), ("templates", "sft"), ("templates", "trl-preference")]
    run_checks(folder, *((check, f"{kind}/{form}") for kind in KINDS for check, form in checks))
    run_checks(folder, *(("prm", f"{kind}/trl-stepwise") for kind in KINDS), PYTHONPATH=str(TOOLS / "trl-with-prm"))
    return lambda kind, form, check: json.loads((folder / kind / f"{form}.{check}.json").read_text())


def has_learned(found):
    return found["steps"] > 0 and found["has_moved"] and math.isfinite(found["loss"]) and found["loss"] > 0


@pytest.mark.parametrize("kind", KINDS)
def test_sft_trainer_trains_the_policys_own_replies_and_nothing_else(seen, kind):
    first, second, last = (as_qwen_writes(kind, run, step) for step, run in enumerate(COMMANDS))
    found = seen(kind, "sft", "sft")
    # The trajectory has all three replies, four free branches the last two, and eight forced ones that passed the last.
    assert sorted(found["trained"]) == sorted([first] + [second] * 5 + [last] * 13) and has_learned(found)


@pytest.mark.parametrize("kind", KINDS)
def test_dpo_trainer_prefers_the_models_own_reply_to_a_given_command_in_the_same_form(seen, kind):
    found = seen(kind, "trl-preference", "dpo")
    assert found["trained"] == [as_qwen_writes(kind, GIVEN[0], 1), as_qwen_writes(kind, GIVEN[1])]
    assert has_learned(found)


@pytest.mark.parametrize("kind", KINDS)
def test_prm_trainer_gets_a_label_at_the_end_of_each_completion(seen, kind):
    found = seen(kind, "trl-stepwise", "prm")
    assert (found["version"], found["labels"]) == ("1.10.0", [[1, 1]]) and has_learned(found)


@pytest.mark.parametrize("form", ["sft", "trl-preference"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_template_renders_the_reply_once_and_leaves_the_prompt_without_loss(seen, kind, form):
    found = seen(kind, form, "templates")
    failed = {name for name, texts in found.items() if isinstance(texts, str)}
    # These take arguments only as text, against the rule of `transformers`. TRL ships a mended copy of each.
    assert failed == ({f"deepseekv3{end}" for end in ("", "_v2", "_v4", "_v5", "_v6")} if kind == "tools" else set())
    assert {"qwen2_5", "llama3_1", "gptoss", "qwen3_5_think", "glm4moe", "deepseekv3_training"} < found.keys() - failed
    assert len(found) > 100
    for name in found.keys() - failed:
        (good,) = (text for text in found[name] if "touch /good" in text)
        assert good.count("touch /good") == 1 and '\\"' not in good and "FIRST" not in good, name
        assert not any(shown in text for text in found[name] for shown in ("Do the task", "FIRST-42", "completed")), (
            name
        )
        if kind != "plain" and name in ("qwen3", "qwen3_5_think", "gptoss", "glm4moe", "laguna_v3", "lfm2_2_5_v4"):
            assert good.count("Thought 1.") == 1, name
