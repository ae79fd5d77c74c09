"""Jobs on a cluster of several Ray nodes."""

import itertools
import json
import re
import select
import socket
import subprocess
import sys

import httpx
import pytest
from support.files import write_files
from support.host import own_store
from support.jobs import JobRun, cli, scripted
from support.model_server import steps_taken, unused_port
from support.ray_nodes import Nodes
from support.tasks import passes_if, write_task
from support.waiting import wait_for

pytestmark = pytest.mark.own_ray


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("cluster")) as started, socket.create_server(("127.0.0.1", 0)) as proxy:
        started.metrics_port, started.proxy = unused_port(), proxy
        site = {"https_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "no_proxy": ""}
        site["RAY_metrics_report_interval_ms"] = "2000"
        started.add("a", f"--metrics-port={started.metrics_port}", env=site)
        yield started


def branches_by_nodes(job):
    """By the node that played each, and the one that saved its state."""
    collectors = {row["rollout_id"]: row["node"] for row in job.table("rollouts", kind="collect")}
    origins = {row["state_id"]: collectors.get(row["rollout_id"]) for row in job.table("states") if row["step"]}
    return {(row["node"], origins.get(row["state_id"])) for row in job.table("rollouts", kind="branch")}


@pytest.mark.root
def test_two_nodes_branch_from_each_others_snapshots_and_the_job_outlives_one(nodes, tmp_path, model_server):
    """The second has an empty container store, and joins while the job runs."""
    task = write_task(tmp_path / "t", passes_if("[ -s /random ]"), dockerfile="RUN date +%N >/built")

    numbers, begun, gates = itertools.count(1), [], {}

    def respond(request):
        if steps_taken(request) == 0:
            wait_for(lambda: len(model_server.requests) >= 3)  # More than the head has slots.
            return "head -c 9 /dev/urandom | base64 | tee /random"
        if request.get("temperature") != 0.5 or steps_taken(request) > 1:
            return "SUBMIT"
        begun.append(number := next(numbers))
        wait_for(gates.get(number, lambda: True))
        return "cat /random"

    model_server.respond = respond
    branch = {"states": [1], "rollouts_per_state": 1, "policy": model_server.policy | {"temperature": 0.5}}
    job = JobRun(tmp_path, task, model_server.policy, collect={"trajectories_per_task": 3}, branch=branch)
    job.start(nodes.override)
    wait_for(lambda: len(model_server.requests) == 2)
    nodes.add("b", env=own_store(tmp_path / "b") | {"LLENVS_RAY_SCRATCH": str(tmp_path / "b")})
    job.finish()
    assert {row["node"] for row in job.table("rollouts", kind="collect")} == {"a", "b"}

    # The first new branches wait until both nodes have one, and the last four hold all slots until the crash.
    gates |= dict.fromkeys((4, 5), lambda: len(begun) > 5)
    gates |= dict.fromkeys(range(12, 16), lambda: "b" not in nodes.processes)
    job.start(nodes.override, "branch.rollouts_per_state=5")
    wait_for(lambda: len(begun) == 15, 240)
    nodes.crash("b")
    assert "Node b was lost" in job.finish()
    assert branches_by_nodes(job) >= {("a", "b"), ("b", "a")}
    rows = job.table("rollouts", kind="branch")
    assert len({row["rollout_id"] for row in rows}) == len(rows) == 15
    assert {(row["reward"], row["restore_method"], row["restore_faithful"]) for row in rows} == {
        (1, "snapshot_fs", True)
    }
    assert 2 in {row["attempts"] for row in rows}
    steps = {(row["rollout_id"], row["step"]): row["observation"] for row in job.table("steps")}
    written = {row["state_id"]: steps[row["rollout_id"], 0] for row in job.table("states", step=1)}
    assert all(steps[row["rollout_id"], 1] == written[row["state_id"]] for row in rows)
    wait_for(lambda: not list((tmp_path / "b").glob("llenvs-ray-*")) and not job.leftovers(), 30)


def test_a_snapshot_reaches_a_node_once_and_ray_exports_the_metrics(nodes, tmp_path, model_server):
    branch = {"states": [1], "rollouts_per_state": 10_000, "policy": scripted("sleep 2")}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted("date +%N >/random"), branch=branch)
    nodes.add("c")
    process = job.start(nodes.override)
    wait_for(lambda: {row["node"] for row in job.table("rollouts", kind="branch")} == {"a", "c"})
    for archive in job.output.glob("snapshots/*.tar"):
        archive.unlink()
    earlier = len(job.table("rollouts"))
    wait_for(lambda: len(job.table("rollouts")) > earlier + 8)

    text = cli("status", job.output).stdout
    assert re.search(r"Running on .*: \d rollouts on 2 nodes.\nRollouts: +\d+ of 10,001", text)
    assert re.search(r"Rate: +[\d.]+ a minute\nTime left: about [\d.]+ (min|h)\nErrors: +none", text)

    def exported():
        token = {"Authorization": f"Bearer {(nodes.folder / 'token').read_text()}"}
        page = httpx.get(f"http://127.0.0.1:{nodes.metrics_port}/metrics", headers=token).text
        return re.search(r'^ray_llenvs_attempts_total\{.*outcome="ok".*\} [1-9]', page, re.MULTILINE) and page

    assert "ray_llenvs_command_seconds_bucket" in wait_for(exported, 40)
    assert not select.select([nodes.proxy], [], [], 0)[0], "Ray called the site's proxy"
    nodes.stop("c")
    process.terminate()
    job.finish(expect=130)
    assert {(row["status"], row["restore_method"]) for row in job.table("rollouts", kind="branch")} == {
        ("ok", "snapshot_fs")
    }
    assert cli("status", job.output).stdout.startswith("Stopped")


def test_a_node_with_other_packages_is_named_before_any_work_and_a_dead_one_is_not_ok(nodes, tmp_path):
    metadata = {"harbor-0.26.99.dist-info/METADATA": "Name: harbor\nVersion: 0.26.99\n"}
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted())
    nodes.add("odd", env={"PYTHONPATH": str(write_files(tmp_path / "packages", metadata))})
    nodes.add("bare", env={"LLENVS_RAY_TOOLS": str(tmp_path / "no-tools")})
    try:
        text = cli("doctor", job.path, nodes.override, expect=1).stdout
        assert re.search(r"node bare +no: It does not find .*no-tools.*`llenvs-ray setup`", text)
        assert re.search(r"node a +ok", text) and re.search(r"node odd +no: Node odd has harbor 0.26.99, not", text)
        assert "Node odd has harbor 0.26.99" in job.run(nodes.override, expect=1) and not job.table("states")
    finally:
        nodes.crash("odd")
        nodes.crash("bare")
    text = cli("doctor", job.path, nodes.override, expect=None).stdout  # The head may list it for a while yet.
    assert re.search(r"node a +ok", text) and not re.search(r"node odd +(ok|no: Node odd has)", text)


def test_the_cluster_refuses_a_caller_without_its_token(nodes, tmp_path):
    assert (nodes.folder / "token").stat().st_mode & 0o77 == 0
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted())
    text = job.run(f"cluster.address={(nodes.folder / 'address').read_text()}", expect=2)
    assert "Cannot join the Ray cluster" in text and "uthentication" in text and not job.table("states")
    assert "has a head already" in cli("node", "--head", nodes.folder, expect=2).stderr


def test_an_address_that_leads_nowhere_is_named(tmp_path):
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted())
    address = f"cluster.address=127.0.0.1:{unused_port()}"
    assert "Connection refused" in job.run(address, expect=2)
    assert "no such folder" in cli("doctor", job.path, "cluster.folder=typo", expect=1).stdout


def test_a_job_whose_head_dies_stops_with_its_rows_intact(nodes, tmp_path):
    """Last, because it ends the cluster."""
    job = JobRun(tmp_path, write_task(tmp_path / "t"), scripted("sleep 2"), collect={"trajectories_per_task": 1000})
    job.start(nodes.override)
    kept = wait_for(lambda: job.table("rollouts"))
    nodes.stop("a")
    assert "head at 127.0.0.1" in job.finish(expect=1) and job.leftovers() == []
    assert all(row in job.table("rollouts") for row in kept) and not job.table("rollouts", status="error")


RUNNER = """
import json, sys
from llenvs_ray import Action, HarborAdapter, TrajectoryRunner
task, root, folder, how = sys.argv[1:]
if how == "ray.init":
    from llenvs_ray.actors import cluster
    from llenvs_ray.core.config import ClusterConfig
    cluster.connect(ClusterConfig(folder=folder), None)  # This is `ray.init()` with the cluster's token, on loopback.

class ShowsItsNode:
    def act(self, state):
        import ray
        return "SUBMIT" if state.metadata.step > 1 else f"sleep 1; echo {ray.get_runtime_context().get_node_id()}"

env = HarborAdapter().get_environment(dataset_path=task, state_capture_mode="auto", snapshot_artifact_root=root)
state = env.step(env.reset()[0], Action(text="date +%N >/random")).next_state
joining = {"cluster": {"folder": folder}} if how == "argument" else {}
with TrajectoryRunner(env, {"type": "python", "import_path": ShowsItsNode}, **joining) as runner:
    found = [each for _ in range(2) for each in runner.run_batch_from_states([state] * 12)]
print(json.dumps([(each.reward, each.transitions[0].next_state.observation.state.text) for each in found]))
"""


@pytest.mark.parametrize("how", ["argument", "ray.init"])
def test_a_runner_uses_every_node_of_a_joined_cluster(tmp_path, how):
    task = write_task(tmp_path / "t", passes_if("[ -s /random ]"))
    with Nodes(tmp_path / "cluster") as two:
        two.add("first"), two.add("second")
        program = [sys.executable, "-c", RUNNER, task, tmp_path / "kept", two.folder, how]
        rewards, node_ids = zip(*json.loads(subprocess.check_output(program)), strict=True)
    assert rewards == (1,) * 24 and len(set(node_ids)) == 2
