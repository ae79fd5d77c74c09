"""Whole jobs through the command line, on real Ray, real containers and real Parquet."""

import json
import os
import pty
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import duckdb
import pytest
from support.files import write_files
from support.host import IS_ROOT, remove_from_outside
from support.jobs import JobRun, cli, scripted
from support.paths import CLI, EXAMPLES
from support.tasks import passes_if, write_task
from support.tools import tools_with_criu
from support.waiting import wait_for


@pytest.mark.own_ray
def test_the_demo_gives_values_that_differ_and_connects_to_nothing_outside(tmp_path):
    job = JobRun(tmp_path, EXAMPLES, {})
    job.path = EXAMPLES.parent / "demo.yaml"
    # A tracer takes the privileges from rootless Podman's setuid helpers.
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    tracer = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", calls, "-o", tmp_path / "trace"] if IS_ROOT else []
    overrides = [f"output={job.output}", "branch.rollouts_per_state=1", "branch.states=[1]"]
    overrides += ["branch.count_unfaithful=true"] * bool(tracer)  # CRIU cannot dump under a tracer.
    text = job.run(*overrides, prefix=tracer)

    assert "Value by step" in text
    assert [row["reward"] for row in job.table("rollouts", kind="collect")] == [1] * 5
    assert {row["value"] for row in job.table("values")} >= {0, 1}
    if IS_ROOT:
        # Only socket addresses: netlink requests to this machine's kernel mention others.
        found = re.findall(r'sin_addr=inet_addr\("(.*?)"|"([^"]*)", &sin6_addr', (tmp_path / "trace").read_text())
        addresses = {v4 or v6 for v4, v6 in found}
        assert "127.0.0.1" in {address.removeprefix("::ffff:") for address in addresses}
        assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_the_tables_hold_the_whole_tree_and_open_in_duckdb(tmp_path):
    task = write_task(tmp_path / "count", "wc -l </log | awk '{print $1 / 4}' >/logs/verifier/reward.txt")
    branch = {"rollouts_per_state": 2, "policy": scripted("echo b >>/log; echo b")}
    job = JobRun(tmp_path, task, scripted("echo 1 >>/log", "echo 2 >>/log; exit 3"), branch=branch)
    text = job.run()

    (collected,), states = job.table("rollouts", kind="collect"), job.table("states")
    assert (collected["status"], collected["reward"], collected["stop_reason"]) == ("ok", 0.5, "submitted")
    assert (collected["state_id"], collected["restore_method"], collected["restore_faithful"]) == (None, None, None)
    assert [state["parent_state_id"] for state in states] == [None, states[0]["state_id"], states[1]["state_id"]]
    steps = job.table("steps", rollout_id=collected["rollout_id"])
    assert [(step["step"], step["exit_code"]) for step in steps] == [(0, 0), (1, 3), (2, None)]
    branches = duckdb.sql(f"""
        select states.step, list(steps.step order by steps.step), list(observation order by steps.step)
        from '{job.output}/rollouts/*.parquet' rollouts
        join '{job.output}/states/*.parquet' states using (state_id)
        join '{job.output}/steps/*.parquet' steps on steps.rollout_id = rollouts.rollout_id
        where rollouts.restore_method = 'snapshot_fs' and rollouts.restore_faithful
        group by states.step, rollouts.rollout_id order by 1
    """).fetchall()
    assert branches == [(step, [step, step + 1], ["b", ""]) for step in (0, 0, 1, 1, 2, 2)]
    assert [(row["value"], row["n"], row["n_planned"]) for row in job.table("values")] == [
        (value, 2, 2) for value in (0.25, 0.5, 0.75)
    ]
    manifest = json.loads((job.output / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["tasks"][0]["checksum"]) == (2, collected["task_checksum"])
    assert manifest["branch_policy_id"] == job.table("values")[0]["policy_id"] != collected["policy_id"]
    assert "0.75" in text and "\x1b" not in text
    assert job.leftovers() == []


@pytest.mark.parametrize(("method", "n"), [("snapshot_fs", 12), ("replay", 3), ("snapshot_exact", 3)])
def test_a_known_success_probability_is_inside_the_interval(tmp_path, method, n):
    """The prefix makes /a. Then each of two commands is played with probability 0.7, and the task needs all three."""
    task = write_task(tmp_path / "t", passes_if("ls /a /b /c"), solution="touch /a\ntouch /b\ntouch /c")
    branch = {"states": [1], "rollouts_per_state": n, "restore": method, "policy": {"type": "oracle", "noise": 0.3}}
    job = JobRun(tmp_path, task, {"type": "oracle"}, {"text_exec_mode": "tmux_session"}, branch=branch)
    job.run()
    (value,) = job.table("values")
    assert value["n"] == n and value["ci_low"] < 0.49 < value["ci_high"]
    assert n < 12 or 0.05 < value["ci_low"] < value["ci_high"] < 0.95
    skipped = {step["rollout_id"] for step in job.table("steps", action=": skipped")}
    for row in job.table("rollouts", kind="branch"):
        assert (row["restore_method"], row["reward"]) == (method, row["rollout_id"] not in skipped)


@pytest.mark.portable
def test_copies_of_the_in_memory_server_all_pass_and_are_never_files_only(tmp_path):
    params = {"text_exec_mode": "tmux_session"}
    job = JobRun(tmp_path, EXAMPLES / "vault-token", {"type": "oracle"}, params, branch={"rollouts_per_state": 1})
    assert "gVisor" not in job.run()
    steps = {state["state_id"]: state["step"] for state in job.table("states")}
    found = Counter(
        (steps[r["state_id"]], r["restore_method"], r["reward"]) for r in job.table("rollouts", kind="branch")
    )
    running = ("snapshot_exact", 1)
    assert found == {(0, "snapshot_fs", 1): 1, (1, *running): 1, (2, *running): 1, (3, *running): 1}


def test_without_the_tools_a_state_with_a_process_gets_no_value_and_the_run_names_setup(tmp_path):
    """A system's own CRIU or runsc would be found, so those are hidden behind programs that fail."""
    for name in ("criu", "runsc"):
        if shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
            (tmp_path / name).symlink_to("/bin/false")
    branch = {"rollouts_per_state": 1, "policy": scripted()}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted("sleep 99 &"), branch=branch)
    text = job.run(expect=1, env={"LLENVS_RAY_TOOLS": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert "`llenvs-ray setup`" in text and ("No exact snapshots here" in text) != (tmp_path / "criu").exists()
    assert [row["value"] for row in job.table("values")] == [1, None]
    assert job.table("rollouts", restore_method="snapshot_fs+replay", reward=None)


def test_unfaithful_restores_are_counted_and_left_out(tmp_path):
    branch = {"rollouts_per_state": 2, "restore": "snapshot_fs", "policy": scripted()}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted("sleep 99 &"), branch=branch)
    assert "running: sleep" in job.run(expect=1)
    columns = ("n", "n_unfaithful", "value", "value_low", "value_high")
    assert [[row[name] for name in columns] for row in job.table("values")] == [[2, 0, 1, 1, 1], [0, 2, None, 0, 1]]


def test_one_build_per_content_and_an_image_per_task(tmp_path):
    nonce = os.urandom(8).hex()
    tasks = [
        write_task(tmp_path / folder, dockerfile=f"RUN echo {content} $(date +%N) >/built # {nonce}")
        for folder, content in (("one/same-name", "x"), ("two/same-name", "y"), ("twin", "x"))
    ]
    job = JobRun(tmp_path, tasks, scripted("cat /built"), collect={"trajectories_per_task": 2})
    job.run()
    seen = Counter(step["observation"] for step in job.table("steps", step=0))
    assert sorted((text[0], count) for text, count in seen.items()) == [("x", 4), ("y", 2)]
    assert len({row["task_checksum"] for row in job.table("rollouts", task_name="same-name")}) == 2


def test_rollouts_queue_and_containers_never_pass_the_limit(tmp_path):
    policy = scripted("true", latency_sec=0.3)
    job = JobRun(
        tmp_path,
        write_task(tmp_path / "t"),
        policy,
        branch={"rollouts_per_state": 2},
        cluster={"max_containers": 2},
    )
    job.start()
    most = job.most_containers()
    job.finish()
    assert most == 2 and len(job.table("rollouts", status="ok")) == 5


def test_broken_tasks_do_not_stop_the_others_and_can_be_mended(tmp_path):
    tasks = tmp_path / "tasks"
    write_task(tasks / "good")
    write_task(tasks / "unbuildable", dockerfile="RUN echo no such compiler; false")
    write_task(tasks / "unreadable", files={"task.toml": "[environment"})
    write_task(tasks / "ungraded", """echo '{"a": 1, "b": 0}' >/logs/verifier/reward.json; echo done""")
    write_files(tasks, {"README.md": "Not a task."})
    job = JobRun(tmp_path, tasks, scripted())
    text = job.run(expect=1)
    assert "no such compiler" in text and "not valid TOML" in text and "environment.reward_key" in text
    assert {row["task_name"]: (row["status"], row["reward"], row["error"]) for row in job.table("rollouts")} == {
        "good": ("ok", 1, None),
        "unbuildable": ("error", None, "build_failed"),
        "unreadable": ("error", None, "task_invalid"),
        "ungraded": ("error", None, "verifier_failed"),
    }
    (ungraded,) = job.table("rollouts", task_name="ungraded")
    assert (ungraded["rewards"], ungraded["attempts"], ungraded["verifier_output"]) == (
        '{"a": 1.0, "b": 0.0}',
        1,
        "done\n",
    )

    write_task(tasks / "unbuildable", dockerfile="")
    write_task(tasks / "unreadable")
    job.run(expect=1)
    assert Counter(row["status"] for row in job.table("rollouts")) == {"ok": 3, "error": 1}


@pytest.mark.parametrize("victim", ["container", pytest.param("actor", marks=pytest.mark.own_ray)])
def test_a_lost_container_or_actor_costs_a_retry_and_gives_one_row(tmp_path, victim):
    task = write_task(tmp_path / "t", passes_if("[ $(wc -l </log) = 2 ]"))
    job = JobRun(tmp_path, task, scripted("echo >>/log", "echo >>/log; sleep 3"))
    job.start()
    wait_for(lambda: len(job.table("states")) == 2)
    (container,) = job.containers()
    if victim == "container":
        remove_from_outside(container)
    else:
        found = subprocess.check_output(["pgrep", "-f", "^ray::Worker"], text=True).split()
        checkpoint = f"llenvs-ray-{job.process.pid}-".encode()
        (actor,) = [pid for pid in found if checkpoint in os.fsencode(os.readlink(f"/proc/{pid}/fd/1"))]
        os.kill(int(actor), 9)
    wait_for(lambda: set(job.containers()) - {container} and container not in job.containers("--all"))
    job.finish()
    (row,) = job.table("rollouts")
    assert (row["reward"], row["attempts"], row["resume_method"]) == (1, 2, "snapshot_fs")
    assert row["resume_faithful"]
    assert [step["step"] for step in job.table("steps")] == [0, 1, 2]
    assert job.leftovers() == []


def test_a_terminal_gets_a_live_bar(tmp_path):
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted("sleep 1"))
    ours, theirs = pty.openpty()
    process = subprocess.Popen([CLI, "run", job.path], stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while True:
            shown += terminal.read(4096)
    assert process.wait() == 0
    assert b"\x1b[2K" in shown and b"0/1 rollouts, 1 running" in shown and b"Mean reward" in shown


@pytest.mark.own_ray
def test_a_long_tmpdir_and_odd_paths_work_and_hold_no_socket(tmp_path):
    folder = tmp_path / ("a, b: 'c' " + "x" * 80)
    task = write_task(folder / "задача", passes_if("[ -f /a ]"))
    (folder / "tmp").mkdir()
    job = JobRun(
        folder, task, scripted("touch /a", "sleep 99 &"), branch={"rollouts_per_state": 1, "policy": scripted()}
    )
    job.start(env={"TMPDIR": str(folder / "tmp")})
    wait_for(lambda: job.table("states"))
    sockets = Path("/proc/net/unix").read_text()
    assert f"/tmp/llenvs-ray-{job.process.pid}-" in sockets and str(tmp_path) not in sockets
    job.finish()
    assert [(row["task_name"], row["value"]) for row in job.table("values")] == [("задача", v) for v in (0, 1, 1)]
    assert job.table("rollouts", restore_method="snapshot_exact")
    assert list((folder / "tmp").iterdir()) == []


def test_exact_snapshots_that_cannot_work_are_refused_before_any_work(tmp_path):
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted(), branch={"restore": "snapshot_exact"})
    text = job.run(expect=2, env=tools_with_criu(tmp_path, "false"))
    assert "snapshot_exact` cannot work here" in text and "`auto`" in text and "gvisor" in text
    assert job.table("states") == job.table("rollouts") == []
    job.run("branch.restore=auto", "branch.rollouts_per_state=1")


@pytest.mark.portable
def test_doctor_says_what_works():
    done = cli("doctor", "--require", "snapshot_exact")
    report = dict(line.split(maxsplit=1) for line in done.stdout.splitlines())
    assert report["containers"] == report["snapshot_fs"] == "ok"
    assert report["snapshot_exact"] == report["quick_start"] == "ok"
    assert report["gvisor"].startswith("ok")


def test_doctor_names_setup_when_the_systems_tools_cannot_dump(tmp_path):
    for name in ("criu", "runsc"):
        (tmp_path / name).symlink_to("/bin/false")
    env = {"LLENVS_RAY_TOOLS": str(tmp_path / "none"), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted(), branch={"restore": "auto"})
    lines = cli("doctor", job.path, "--require", "gvisor", env=env, expect=1).stdout.splitlines()
    report = dict(line.split(maxsplit=1) for line in lines if line.startswith(("snapshot_exact", "gvisor")))
    assert len(report) == 2 and all(
        each.startswith("no: ") and "`llenvs-ray setup`" in each for each in report.values()
    )
