"""`llenvs-ray doctor` names what is wrong with a job's model server."""

import pytest
from support.jobs import JobRun
from support.model_server import completion, error, unused_port

from llenvs_ray.cli.doctor_models import NotStartedError, policies_to_try, why_unusable
from llenvs_ray.core.jobfile import load_job

KEY = "sk-secret-0123456789"


async def test_doctor_names_what_is_wrong_with_a_model(tmp_path, model_server, monkeypatch):
    async def why(*overrides, answers=("OK",)):
        model_server.script(*answers)
        job = load_job(path, overrides)
        return await why_unusable(job, *policies_to_try(job).values())

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    path, dead = JobRun(tmp_path, tmp_path, model_server.policy).path, f"http://127.0.0.1:{unused_port()}"
    assert await why(answers=[error(429, "Slow down"), completion("O", "length")]) is None
    assert await why(answers=[error(400, "The limit is below the thinking budget"), "OK"]) is None
    assert "Bad [redacted]" in await why(answers=[error(401, f"Bad {KEY}")])
    assert "Out of memory" in await why(answers=[error(500, "Out of memory")])
    assert "Loading" in await why(answers=[error(503, "Loading")])
    assert "not a chat completion" in await why(answers=[{"hello": 1}])
    assert "no token ids" in await why("policy.token_ids=true")
    assert "no usage" in await why("max_total_tokens=9", answers=[completion("OK") | {"usage": None}])
    assert "not a valid address" in await why("policy.base_url=http://127.0.0.1:99999")
    assert dead in await why(f"policy.base_url=['{model_server.url}', '{dead}']")
    assert "Cannot load" in await why("policy={type: python, import_path: 'nowhere:Policy'}")
    assert "No tools" in await why("environment.params.tool_mode=true", answers=[error(400, "No tools")])
    assert model_server.requests[-1]["tools"]
    with pytest.raises(NotStartedError):
        await why(f"policy.base_url={dead}", "slurm.model_server=serve")
