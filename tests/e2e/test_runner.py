"""`TrajectoryRunner`, on real Ray and real containers."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.files import write_files
from support.host import containers, leftovers
from support.jobs import scripted
from support.player import Player, tool
from support.tasks import passes_if, write_task
from support.waiting import wait_for

from llenvs_ray import (
    Action,
    HarborAdapter,
    LlenvsError,
    Signal,
    State,
    TrajectoryRunner,
    harbor_restore,
    harbor_snapshot_restore,
)

LINES = "wc -l </log | awk '{print $1 / 4}' >/logs/verifier/reward.txt"


@pytest.fixture(scope="module", autouse=True)
def one_ray(tmp_path_factory):
    """An open runner keeps Ray up for the others."""
    with HarborAdapter().get_environment(dataset_path=write_task(tmp_path_factory.mktemp("t"))) as env:
        state, _ = env.reset()
    with TrajectoryRunner(env, scripted()) as runner:
        runner.run_batch_from_states([state])
        yield
    wait_for(lambda: not leftovers(os.getpid()), 20)


def states_of(env, *commands, index=0):
    run = Player(env, env.reset(options={"task_index": index})[0])
    states = [run.state, *(run.step(command).next_state for command in commands)]
    env.close()
    return states


@pytest.mark.portable
def test_one_trajectory_per_state_in_order_within_the_batch_size(make_env, tmp_path):
    tasks = [write_task(tmp_path / "a", LINES), write_task(tmp_path / "b", "true")]
    env = make_env(tasks, max_steps=3, extra_rewards=[lambda state, *_: Signal(name="n", reward=state.metadata.step)])
    inputs = [*states_of(env, "echo >>/log", "echo >>/log")[::-1], *states_of(env, index=1)]
    with TrajectoryRunner(env, scripted("echo >>/log; sleep 2; echo hi")) as runner, ThreadPoolExecutor() as pool:
        running, counts = pool.submit(runner.run_batch_from_states, inputs * 2, batch_size=2), []
        while not running.done():
            counts.append(len(containers(os.getpid(), "--all")))
            time.sleep(0.2)
    found = running.result()
    assert max(counts) == 2 and [each.initial_state for each in found] == inputs * 2
    assert [(each.status, each.reward, each.stop_reason, each.error) for each in found] == [
        ("ok", 0.75, "max_steps", None),
        ("ok", 0.5, "submitted", None),
        ("ok", 0.25, "submitted", None),
        ("error", None, "error", "verifier_failed"),
    ] * 2
    first, last = found[1].transitions
    assert (first.state, first.next_state.observation.state.text, first.rewards.total) == (inputs[1], "hi", 1)
    assert (last.state, last.action, last.terminated, last.rewards.total) == (
        first.next_state,
        Action("SUBMIT"),
        True,
        2.5,
    )
    assert found[1].final_state.hidden.trajectory[0] == "echo >>/log" and found[1].restore_method == "replay"


def test_a_forced_action_comes_first_and_then_the_policy(make_env, tmp_path):
    env = make_env(write_task(tmp_path / "t", LINES), tool_mode=True)
    _, state = states_of(env, tool("write_file", path="/log", content="1\n"))
    actions = [tool("execute_command", command="seq 2 >>/log"), tool("submit"), tool("nosuch")]
    with TrajectoryRunner(env, scripted("echo >>/log"), {"temperature": 0}) as runner:
        found = runner.run_batch_from_state_actions([state] * 3, actions)
    assert [(each.reward, len(each.transitions)) for each in found] == [(1, 3), (0.25, 1), (0.5, 3)]
    assert [each.transitions[0].action for each in found] == actions
    assert found[2].transitions[0].rewards.by_name("tool_validity").reward == 0


def test_each_way_to_restore_and_rollouts_that_capture_their_own_states(make_env, tmp_path):
    task, root = write_task(tmp_path / "t", passes_if("cmp /a /b")), tmp_path / "kept"
    env = make_env(task, state_capture_mode="auto", snapshot_artifact_root=root)
    _, state = states_of(env, "date +%N | tee /a")
    policy = scripted(f"echo {state.observation.state.text} >/b")

    def outcome(environment, restore_fn, start=state):
        with TrajectoryRunner(environment, policy, restore_fn=restore_fn) as runner:
            (found,) = runner.run_batch_from_states([start])
        return found

    def by_hand(env, state):
        env.step(env.reset()[0], Action(text="touch /a"))

    for environment, restore_fn, expected in [
        (env, None, (1, "snapshot_fs", None)),
        (env, harbor_restore, (None, "replay", "restore_unfaithful")),
        (make_env(task), lambda env, state: harbor_snapshot_restore(env, state, root), (1, "snapshot_fs", None)),
        (env, by_hand, (None, "replay", "restore_unfaithful")),
        (env, lambda env, state: env.reset(), (None, None, "hook_failed")),
    ]:
        found = outcome(environment, restore_fn)
        assert (found.reward, found.restore_method, found.error) == expected, found.error_message
    later = outcome(env, harbor_snapshot_restore).transitions[0].next_state
    assert Player(env, harbor_snapshot_restore(env, later)).step("SUBMIT").rewards.total == 1
    assert containers(os.getpid(), "--all") == []


def test_a_state_without_a_record_gives_a_reward_only_if_its_replays_agree(make_env, model_server):
    env = make_env()
    steps = ("echo 1 >/f", "echo $RANDOM$RANDOM >/g", "rm /g; echo $RANDOM$RANDOM")
    _, *states = states_of(env, *steps)
    states.append(states_of(env, "sleep 99 & sleep .1")[1])
    with TrajectoryRunner(env, model_server.policy) as runner:
        found = runner.run_batch_from_states(states)
    assert [(each.reward, each.restore_faithful) for each in found] == [(1, True), *[(None, False)] * 2, (None, None)]
    for each, reason in zip(found[1:], ("other files: /g", "step 2 printed", "running: sleep"), strict=True):
        assert each.error == "restore_unfaithful" and reason in each.error_message
    assert len(model_server.requests) == 1


def test_sampling_overrides_history_and_seeds_reach_the_model(make_env, model_server):
    env = make_env()
    *_, state = states_of(env, "echo 1", "echo 2", "echo 3")
    backend = model_server.policy | {"temperature": 1, "history": 1}
    for _ in range(2):
        with TrajectoryRunner(env, backend, {"temperature": 0.2, "max_tokens": 9}) as runner:
            assert [each.reward for each in runner.run_batch_from_states([state] * 2)] == [1, 1]
            runner.run_batch_from_states([state])
    request = model_server.requests[0]
    assert (request["temperature"], request["max_tokens"]) == (0.2, 9)
    _, instruction, *shown = (message["content"] for message in request["messages"])
    assert "first 2 steps are not shown" in instruction and shown == ["echo 3", "3"]
    first, second = ({request["seed"] for request in model_server.requests[n : n + 3]} for n in (0, 3))
    assert first == second and len(first) == 3


class ShowsItsProcess:
    def act(self, state):
        return "SUBMIT" if state.hidden.trajectory else f"echo {os.getpid()} {os.environ.get('SHOWN')}"


def test_later_batches_use_the_same_worker_also_after_a_failed_or_interrupted_one(make_env, monkeypatch):
    monkeypatch.delenv("SHOWN", raising=False)
    env = make_env(pass_env=["SHOWN"])
    (state,) = states_of(env)

    def shown():
        (found,) = runner.run_batch_from_states([state])
        return found.transitions[0].next_state.observation.state.text.split()

    with TrajectoryRunner(env, {"type": "python", "import_path": ShowsItsProcess}) as runner:
        first = shown()
        with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(lambda: wait_for(lambda: containers(os.getpid())) and os.kill(os.getpid(), signal.SIGINT))
            runner.run_batch_from_state_actions([state] * 9, [Action(text="sleep 99")] * 9, batch_size=2)
        assert not containers(os.getpid()) and shown() == first
        os.kill(int(first[0]), signal.SIGKILL)
        assert shown()[0] != first[0]
        monkeypatch.setenv("SHOWN", "changed")
        assert shown()[1] == "changed"
        last = int(shown()[0])
    wait_for(lambda: not psutil.pid_exists(last), 20)


@pytest.mark.portable
def test_the_newest_state_and_the_last_forked_one_need_no_capture_mode(make_env, tmp_path):
    player = Player(make_env(write_task(tmp_path / "t", passes_if("cmp /a /b"))))
    forked = player.step("date +%N | tee /a").next_state
    player.env.fork()[0].close()
    middle, newest = (player.step("true").next_state for _ in range(2))
    with TrajectoryRunner(player.env, scripted(f"echo {forked.observation.state.text} >/b")) as runner:
        found = runner.run_batch_from_states([State.from_json(forked.to_json()), middle, newest])
    assert [(each.reward, each.restore_method) for each in found] == [
        (1, "snapshot_fs"),
        (None, "replay"),
        (1, "snapshot_fs"),
    ]
    assert player("cat /a") == forked.observation.state.text


def test_an_unfaithful_container_lends_neither_its_snapshot_nor_its_fingerprint(make_env, tmp_path):
    env = make_env(runtime_probing=True)
    _, state = states_of(env, "date +%N >/a")
    with pytest.warns(UserWarning, match="not faithful"):
        harbor_restore(env, state)
    with TrajectoryRunner(env, scripted()) as runner:
        (found,) = runner.run_batch_from_states([state])
    assert (found.error, found.restore_method, found.restore_faithful) == ("restore_unfaithful", "replay", False)

    def wrongly(env, state, calls=[]):  # noqa: B006  Each rollout must get its own list.
        assert not calls
        calls.append(env.step(env.reset()[0], Action(text="touch /b")))

    lax = make_env(state_capture_mode="auto", snapshot_artifact_root=tmp_path / "kept", count_unfaithful=True)
    with TrajectoryRunner(lax, scripted("true"), restore_fn=wrongly) as runner:
        found = runner.run_batch_from_states([state] * 2)
    assert [each.transitions[0].next_state.hidden.snapshot_ref.faithful for each in found] == [False, False]


def test_a_restore_fn_that_outlasts_its_batch_starts_no_container(make_env, tmp_path):
    def slowly(env, state):
        (tmp_path / "begun").touch()
        wait_for((tmp_path / "cancelled").exists)
        try:
            env.reset()
        finally:
            (tmp_path / "ended").touch()

    env = make_env()
    (state,) = states_of(env)
    with TrajectoryRunner(env, scripted(), restore_fn=slowly) as runner:
        with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(lambda: wait_for((tmp_path / "begun").exists) and os.kill(os.getpid(), signal.SIGINT))
            runner.run_batch_from_states([state])
        (tmp_path / "cancelled").touch()
        wait_for((tmp_path / "ended").exists)
        assert not containers(os.getpid())


def test_misuse_is_named_before_any_work(make_env):
    env = make_env()
    state, ended = states_of(env, "SUBMIT")
    runner = TrajectoryRunner(env, scripted())
    assert runner.run_batch_from_states([]) == []
    for call, cause in [
        (lambda: runner.run_batch_from_states([state, ended]), "ended its episode"),
        (lambda: runner.run_batch_from_states([state], batch_size=0), "batch_size"),
        (lambda: runner.run_batch_from_state_actions([state], []), "one action"),
        (lambda: runner.run_batch_from_state_actions([state], [tool("submit")]), "tool_mode"),
        (lambda: TrajectoryRunner(env, "oracle"), "looks like"),
        (lambda: TrajectoryRunner(env, scripted(), {"temperatur": 1}), "temperatur"),
        (lambda: TrajectoryRunner(env, scripted({"name": "submit"})), "tool_mode"),
    ]:
        with pytest.raises(LlenvsError, match=cause):
            call()
    lock = threading.Lock()
    with (
        TrajectoryRunner(env, scripted(), restore_fn=lambda *_: lock) as runner,
        pytest.raises(LlenvsError, match="pickled"),
    ):
        runner.run_batch_from_states([state])


@pytest.mark.parametrize(("before", "closed_runners"), [("", 1), ("import ray", 0)])
def test_a_program_that_closes_nothing_leaves_nothing_and_listens_on_loopback(tmp_path, before, closed_runners):
    program = f"""{before}
from llenvs_ray import HarborAdapter, TrajectoryRunner
env = HarborAdapter().get_environment(dataset_path={str(write_task(tmp_path / "t"))!r})
state, _ = env.reset()
runner = TrajectoryRunner(env, dict(type="scripted", commands=[]))
for _ in range({closed_runners}):
    with runner:
        assert runner.run_batch_from_states([state])[0].reward == 1
assert runner.run_batch_from_states([state])[0].reward == 1
import psutil, ray
def workers():
    return {{p.pid for p in psutil.Process().children(recursive=True) if p.name().startswith("ray::Worker")}}
before = workers()
assert runner.run_batch_from_states([state])[0].reward == 1 and workers() == before != set()
assert ray.get_runtime_context().gcs_address.startswith("127.0.0.1:")
"""
    main = write_files(tmp_path, {"main.py": program}) / "main.py"
    process = subprocess.Popen([sys.executable, main], stderr=subprocess.PIPE, text=True)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 0 and "Traceback" not in errors, errors
    wait_for(lambda: not leftovers(process.pid), 30)
