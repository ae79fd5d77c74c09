"""Before the job: `prepare`, a site's settings, trying the tasks, and the pilot."""

import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import threading
import uuid
from http.server import HTTPServer

import pytest
from support.files import write_files
from support.host import own_store, podman
from support.jobs import JobRun, cli, scripted
from support.model_server import Handler, steps_taken
from support.tasks import PASS, passes_if, write_task

from llenvs_ray import LlenvsError

DONE = passes_if("[ -e /done ]")


@pytest.mark.root
def test_a_node_with_an_empty_store_and_no_registry_runs_what_was_prepared(tmp_path):
    task = write_task(tmp_path / "t", dockerfile="RUN date +%N >/built\nUSER 1234")
    tasks = [{"name": "t", "path": str(task)}]
    files = {
        "registry.json": json.dumps([{"name": "set", "version": "1", "description": "", "tasks": tasks}]),
        "setup.sh": "\ufeffcp /built /added\r\nid -u >>/added\r\n",
    }
    params = {
        "dataset_path": None,
        "registry_path": "registry.json",
        "setup_script": "setup.sh",
        "image_store": "shelf",
    }
    job = JobRun(write_files(tmp_path, files), [], scripted("id -u; cat /built /added"), params)
    assert "Tasks ready: 1, on 1 images" in cli("prepare", job.path, "environment.name=set@1").stdout
    shelved = {path: path.stat().st_mtime_ns for path in (tmp_path / "shelf").glob("*.archive")}
    (tmp_path / "registry.json").unlink()
    job.run("environment.name=set@1", env=own_store(tmp_path / "node"))
    user, built, added, builder = job.table("steps")[0]["observation"].split()
    assert (user, added, builder) == ("1234", built, "0")
    cli("prepare", job.path, "environment.name=set@1")
    assert shelved == {path: path.stat().st_mtime_ns for path in (tmp_path / "shelf").glob("*.archive")}
    (tmp_path / "setup.sh").write_text("true")
    assert "setup_script` was added, edited or removed" in job.run("environment.name=set@1", expect=2)


def test_a_short_name_in_a_dockerfile_means_docker_hub(tmp_path):
    name, real = f"someone/tools:{uuid.uuid4().hex}", shutil.which("podman")
    # `prepare` exports the image, which is quick for a small one.
    subprocess.run(["tar", "-c", "-f", "small.tar", "name"], cwd=write_files(tmp_path, {"name": name}), check=True)
    small = podman("import", "--quiet", tmp_path / "small.tar").strip().removeprefix("sha256:")
    hub = f'#!/bin/sh\ncase "$*" in *" pull "*) shift $(($# - 1)); set -- tag {small} "$1" ;; esac\nexec {real} "$@"\n'
    (write_files(tmp_path, {"bin/podman": hub}) / "bin/podman").chmod(0o755)
    task = write_task(tmp_path / "t", dockerfile="", files={"environment/Dockerfile": f"FROM {name}\n"})
    cli("prepare", JobRun(tmp_path, task, scripted()).path, env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"})
    podman("untag", small, f"docker.io/{name}")
    podman("rmi", "--force", small)


@pytest.mark.portable
def test_a_sites_variables_and_certificates_reach_builds_and_containers_and_no_image(play, tmp_path, monkeypatch):
    key, bundle = tmp_path / "key.pem", tmp_path / "ca.pem"
    subject = ["-subj", "/CN=site", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", bundle]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject], check=True, capture_output=True
    )
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(bundle, key)
    with HTTPServer(("127.0.0.1", 0), Handler) as mirror:
        mirror.socket, mirror.models = context.wrap_socket(mirror.socket, server_side=True), ["package"]
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        monkeypatch.setenv("MIRROR", url := f"https://127.0.0.1:{mirror.server_port}/a b")
        built = f"RUN : {mirror.server_port}; echo $MIRROR >/seen; openssl x509 -noout -subject <$SSL_CERT_FILE >>/seen"
        task = write_task(tmp_path / "t", dockerfile=built)
        (task / "task.toml").write_text("")
        run = play(task, pass_env=["MIRROR", "UNSET"], ca_bundle=bundle, share_host_network=True)
        assert run("cat /seen") == f"{url}\nsubject=CN = site"
        (copy,) = run.env.fork()
        with copy:
            assert copy.state.metadata.info["restore_method"] == "snapshot_fs"
            assert "package" in type(run)(copy, copy.state)('curl -sS "${MIRROR% b}"')
        mirror.shutdown()
    plain = play(task, share_host_network=True)
    assert plain('echo "=$MIRROR$SSL_CERT_FILE"; grep -c . /seen; ls /dev/.llenvs | grep ca.pem').split()[:2] == [
        "=",
        "2",
    ]

    monkeypatch.setenv("MIRROR", "http://user:secret@proxy:3128")
    for settings in ({"pass_env": "MIRROR"}, {"pass_env": "OPENAI_API_KEY"}, {"ca_bundle": key}):
        with pytest.raises(LlenvsError, match=r"holds a secret|no private key"):
            play(task, **settings)


def test_only_a_job_that_opts_in_shares_the_hosts_network_and_its_rows_say_so(tmp_path):
    write_task(tmp_path / "tasks/closed")
    opened = write_task(tmp_path / "tasks/open") / "task.toml"
    opened.write_text(opened.read_text().replace("no-network", "public"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        policy = scripted(f"echo >/dev/tcp/127.0.0.1/{server.getsockname()[1]}")
        job = JobRun(tmp_path, tmp_path / "tasks", policy, {"share_host_network": True})
        assert "1 rollouts were on the host's network" in job.run()
    codes = {row["rollout_id"]: row["exit_code"] for row in job.table("steps", step=0)}
    found = {row["task_name"]: (row["shared_network"], codes[row["rollout_id"]]) for row in job.table("rollouts")}
    assert found == {"closed": (False, 1), "open": (True, 0)}


def test_tasks_whose_reward_means_nothing_are_named_and_can_be_set_aside(tmp_path):
    offline = f"curl -s http://127.0.0.1:1 && {PASS} || echo 0 >/logs/verifier/reward.txt; echo no tools"
    write_task(tmp_path / "tasks/sound", DONE, solution="touch /done")
    write_task(tmp_path / "tasks/offline", offline, solution="touch /done")
    write_task(tmp_path / "tasks/free", solution="true")
    write_task(tmp_path / "tasks/unsolved", DONE)
    job = JobRun(tmp_path, tmp_path / "tasks", scripted("touch /done"), {"max_steps": 1})
    text = job.run("--only=tasks", command="validate", expect=1)
    assert re.findall(r"^ *(\w+) +([\d-]) +(\d) +(\w+) *(.*?) *$", text, re.MULTILINE) == [
        ("free", "1", "1", "passes_without_work", ""),
        ("offline", "0", "0", "oracle_fails", "no tools"),
        ("sound", "1", "0", "sound", ""),
        ("unsolved", "-", "0", "no_oracle", ""),
    ]
    assert "set_aside: [oracle_fails, passes_without_work]" in text and not job.output.exists()

    assert "Setting free aside" in job.run("environment.set_aside=[oracle_fails, passes_without_work]")
    assert sorted(row["task_name"] for row in job.table("rollouts")) == ["sound", "unsolved"]
    assert "Set aside: offline (oracle_fails)" in cli("status", job.output).stdout
    assert "Trying the oracle" not in job.run("environment.set_aside=oracle_fails")
    assert sorted(row["task_name"] for row in job.table("rollouts")) == ["free", "sound", "unsolved"]


def test_a_pilot_projects_what_the_job_then_takes(tmp_path, model_server):
    model_server.respond = lambda r: "SUBMIT" if steps_taken(r) else "head -c 3000000 /dev/urandom >/data"
    tasks = [write_task(tmp_path / name) for name in ("a[1]", "b", "c")]
    branch = {"rollouts_per_state": 2, "states": [1]}
    job = JobRun(tmp_path, tasks, model_server.policy, collect={"trajectories_per_task": 2}, branch=branch)
    text = job.run("--pilot=2")
    assert "played 4 rollouts" in text and not job.output.exists()
    job.run()
    rows = job.table("rollouts")
    assert f"Rollouts:   {len(rows)}\n" in text and re.search(r"Time: +\d+ s.* with \d rollouts at once", text)
    assert f"Tokens:     {sum(row['prompt_tokens'] + row['completion_tokens'] for row in rows)}\n" in text
    megabytes = sum(map(len, job.files().values())) / 1e6
    assert float(re.search(r"Disk: +([\d.]+) MB", text)[1]) == pytest.approx(megabytes, rel=0.1)

    shutil.rmtree(tmp_path / "out.pilot")
    job.output.rename(tmp_path / "out.pilot")
    assert "is no pilot's" in job.run("--pilot=1", expect=2)
