"""Runs `llenvs-ray serve` in a process of its own, and stands in for a model whose tokens are a text's bytes."""

import json
import signal

import httpx

from llenvs_ray_client import Client
from support.jobs import JobRun
from support.model_server import completion
from support.waiting import wait_for


class Service(JobRun):
    def __enter__(self):
        return self.serve()

    def __exit__(self, *_):
        self.client.close()
        if self.process.poll() is None:
            self.stop()

    def serve(self, *arguments, **options):
        before = self.address
        self.start(*arguments, command="serve", **options)
        JobRun.started.remove(self.process)  # It may outlast one test.
        wait_for(lambda: self.process.poll() is not None or self.address != before)
        assert self.process.poll() is None, self.process.stdout.read()
        self.client = Client.from_folder(self.output)
        return self

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        self.finish(130)
        assert self.address is None and self.leftovers() == []

    @property
    def address(self):
        file = self.output / "service.json"
        return json.loads(file.read_text()) if file.exists() else None

    def post(self, path, body=None, **options):
        headers = {"Authorization": f"Bearer {self.address['token']}", "Content-Type": "application/json"}
        return httpx.post(
            self.address["url"] + path, json=body, headers=headers, timeout=60, trust_env=False, **options
        )

    def stored(self, *rollouts):
        """Waits for these rollouts' rows, and returns them."""
        ids = [rollout.rollout_id for rollout in rollouts]
        wait_for(lambda: set(ids) <= {row["rollout_id"] for row in self.table("rollouts")})
        rows = [row for row in self.table("rollouts") if row["rollout_id"] in ids]
        return sorted(rows, key=lambda row: ids.index(row["rollout_id"]))


def ids_of(messages):
    return list("".join(f"<{message['role']}>{message['content']}" for message in messages).encode())


def with_ids(request, text):
    """A reply as vLLM gives it."""
    reply, sampled = completion(text), list(text.encode())
    reply["prompt_token_ids"] = ids_of([*request["messages"], {"role": "assistant", "content": ""}])
    reply["choices"][0] |= {"token_ids": sampled, "logprobs": {"content": [{"logprob": -0.5} for _ in sampled]}}
    return reply


def trained_text(sample):
    return bytes(
        id_ for id_, mask in zip(sample["response_ids"], sample["response_mask"], strict=True) if mask
    ).decode()
