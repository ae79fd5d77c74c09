"""Token ids from conda-forge's build of llama.cpp, which serves SmolLM2-135M-Instruct."""

import os
import subprocess

import httpx
import pytest
from support.model_server import unused_port
from support.paths import ROOT, TESTS
from support.service import Service
from support.tasks import write_task

SERVER = ROOT / ".tools/llama/bin/llama-server"
ONE_END = [[0, False]]
"""Under a grammar, the model could end with <|endoftext|> too."""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    if not SERVER.exists():
        pytest.skip("needs the llama.cpp that `make test-all` installs")
    file, port = tmp_path_factory.mktemp("llama") / "model.gguf", unused_port()
    converter = [ROOT / ".tools/model/bin/python", TESTS / "support/to_gguf.py", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    subprocess.run([*converter, file], env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}, check=True)
    options = [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--offline",
        "--alias",
        "m",
        "-c",
        "1024",
        "-np",
        "1",
        "-t",
        "1",
    ]
    with subprocess.Popen([SERVER, "-m", file, *options], stderr=subprocess.DEVNULL) as server:
        yield f"http://127.0.0.1:{port}"
        server.kill()


@pytest.fixture(scope="module")
def client(tmp_path_factory, url):
    folder = tmp_path_factory.mktemp("service")
    policy = {"type": "openai", "model": "m", "base_url": f"{url}/v1", "max_tokens": 12, "system_prompt": "Be brief."}
    policy["max_outage_sec"] = 60
    with Service(folder, write_task(folder / "t"), policy, {"max_steps": 3}) as service:
        yield service.client


def text_of(url, ids):
    return httpx.post(f"{url}/detokenize", json={"tokens": ids}, trust_env=False).json()["content"]


def rendered(url, messages):
    body = {"messages": messages, "add_generation_prompt": True}
    return httpx.post(f"{url}/apply-template", json=body, trust_env=False).json()["prompt"]


def split(sample):
    """Return all ids, and the sampled ones."""
    sampled = [id_ for id_, mask in zip(sample["response_ids"], sample["response_mask"], strict=True) if mask]
    return sample["prompt_ids"] + sample["response_ids"], sampled


@pytest.mark.parametrize("api", ["chat", "tokens"])
def test_samples_hold_the_servers_prompts_and_replies_and_a_branch_trains_only_on_its_own(client, url, api):
    policy = {"api": api, "extra_body": {"grammar": 'root ::= "echo " [a-z] [a-z]', "logit_bias": ONE_END}}
    (parent,) = client.rollouts(task="t", policy=policy)
    (branch,) = client.rollouts(state_id=parent.state_ids[1], policy=policy)
    for rollout, first in ((parent, 2), (branch, 4)):
        replies = [f"{message['content']}<|im_end|>" for message in rollout.messages[first::2]]
        assert text_of(url, [id_ for sample in rollout.samples for id_ in split(sample)[1]]) == "".join(replies)
        assert text_of(url, split(last := rollout.samples[-1])[0]) == rendered(url, rollout.messages[:-2]) + replies[-1]
        assert [logprob < 0 for logprob in last["response_logprobs"]] == list(map(bool, last["response_mask"]))


def test_only_the_token_api_keeps_a_reply_that_the_tokenizer_would_spell_otherwise_in_one_sample(client, url):
    policy = {
        "extra_body": {"grammar": 'root ::= "echo"', "logit_bias": ONE_END + [[letter, 100] for letter in "echo"]}
    }
    (by_text,), (by_ids,) = (client.rollouts(task="t", policy=policy | {"api": api}) for api in ("chat", "tokens"))
    assert by_text.messages[2]["content"] == "echo" and (len(by_text.samples), len(by_ids.samples)) == (3, 1)
    assert [text_of(url, [id_]) for id_ in split(*by_ids.samples)[1]] == [*"echo", "<|im_end|>"] * 3


def test_a_character_of_several_tokens_is_whole_by_ids_and_gives_no_wrong_ids_by_chat(client, url):
    policy = {"extra_body": {"grammar": 'root ::= "echo 😀"', "logit_bias": ONE_END}}
    (by_text,), (by_ids,) = (client.rollouts(task="t", policy=policy | {"api": api}) for api in ("chat", "tokens"))
    assert (by_text.reward, by_text.samples) == (1, [])
    assert text_of(url, split(*by_ids.samples)[1]) == "echo 😀<|im_end|>" * 3


def test_by_ids_a_cut_off_reply_is_closed_another_prompt_starts_anew_and_a_full_context_is_scored(client, url):
    endless = {"api": "tokens", "max_tokens": 3, "extra_body": {"grammar": 'root ::= "a " root'}}
    (parent,) = client.rollouts(task="t", policy=endless)
    assert text_of(url, split(*parent.samples)[0]).startswith(rendered(url, parent.messages[:-2]))
    (branch,) = client.rollouts(state_id=parent.state_ids[2], policy=endless | {"system_prompt": "Be bold."})
    assert text_of(url, branch.samples[0]["prompt_ids"]) == rendered(url, branch.messages[:-2])
    (flooded,) = client.rollouts(task="t", policy={"api": "tokens", "extra_body": {"grammar": 'root ::= "seq 999"'}})
    assert (flooded.stop_reason, flooded.reward) == ("context_overflow", 1)
