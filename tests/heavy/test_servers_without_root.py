"""With default settings, an ordinary user gets the true values of states that have real servers, by CRIU."""

import pytest
from support.jobs import JobRun, scripted
from support.paths import EXAMPLES
from support.restore_lab import Lab, do
from support.tasks import APT, passes_if, write_task

from llenvs_ray.core.params import EnvParams
from llenvs_ray.runtimes.registry import open_runtime

pytestmark = [pytest.mark.user, pytest.mark.parametrize("kind", ["podman", "apptainer-hpc"])]
DOCKERFILE = f"""{APT}
RUN apt-get update && apt-get install -y --no-install-recommends redis-server nginx-light postgresql
RUN echo 'server {{ listen 81; return 200 "from-memory"; }}' >/etc/nginx/conf.d/answer.conf
"""
SQL = "runuser -u postgres -- psql -qtA -c"
# For each server: the command that starts it, one that leaves a value only in its memory, and a check of that value.
SERVERS = {
    "redis": (
        "service redis-server start; until redis-cli ping | grep PONG; do sleep .1; done",
        "redis-cli config set save ''; redis-cli set key $(date +%N | tee /token)",
        "redis-cli get key | cmp - /token",
    ),
    "nginx": (
        "service nginx start",
        "sed -i s/from-memory/$(date +%N | tee /token)/ /etc/nginx/conf.d/answer.conf; service nginx reload;"
        "until curl -s localhost:81 | grep -f /token; do sleep .1; done; rm /etc/nginx/conf.d/answer.conf",
        "curl -s localhost:81 | grep -f /token",
    ),
    "postgresql": (
        "service postgresql start; until pg_isready; do sleep .1; done",
        f"""{SQL} "create unlogged table t as select '$(date +%N | tee /token)' a" """,  # A crash would empty it.
        f"{SQL} 'create table if not exists u (a int); insert into u values (1); select a from t' | cmp - /token",
    ),
}


def test_vault_token_passes_in_eight_of_eight_copies(tmp_path, kind):
    params, branch = {"environment_type": kind, "text_exec_mode": "tmux_session"}, {"rollouts_per_state": 8}
    job = JobRun(tmp_path, EXAMPLES / "vault-token", {"type": "oracle"}, params, branch=branch)
    assert "gVisor" not in job.run()
    assert [(row["value"], row["n"]) for row in job.table("values")] == [(1, 8)] * 4
    assert len(job.table("rollouts", restore_method="snapshot_exact", restore_faithful=True)) == 24
    assert job.leftovers() == []


@pytest.mark.parametrize("server", SERVERS)
def test_a_server_gets_its_true_values_in_a_job(tmp_path, kind, server):
    start, fill, check = SERVERS[server]
    task = write_task(tmp_path / server, passes_if(f"[ -s /token ] && {check}"), dockerfile=DOCKERFILE)
    branch = {"rollouts_per_state": 2, "policy": scripted()}
    job = JobRun(tmp_path, task, scripted(start, fill, check), {"environment_type": kind}, branch=branch)
    assert "gVisor" not in (text := job.run()), text
    assert [(row["value"], row["n"]) for row in job.table("values")] == [(0, 2), (0, 2), (1, 2), (1, 2)]
    assert len(job.table("rollouts", restore_method="snapshot_exact", restore_faithful=True)) == 6


async def test_the_servers_answer_in_a_copy_of_a_copy(tmp_path, kind):
    with open_runtime(EnvParams(environment_type=kind)) as runtime:
        episode = await (lab := Lab(runtime, tmp_path, kind)).start(dockerfile=DOCKERFILE)
        for name, (start, fill, _) in SERVERS.items():
            await do(episode, f"{start}; {fill}".replace("/token", f"/{name}"))
        for _ in range(3):
            original, episode = episode, await lab.copy(episode, "snapshot_exact")
            for each in (episode, original):
                for name, (_, _, check) in SERVERS.items():
                    await do(each, check.replace("/token", f"/{name}"))
        await do(episode, "service postgresql restart && service nginx stop && service redis-server stop")
