"""For TRL's `GRPOTrainer`: pass `RolloutFunc(folder)` as its `rollout_func`, and `task_reward` as a reward function."""

import asyncio
import math
import queue
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from llenvs_ray_client.async_client import AsyncClient
from llenvs_ray_client.protocol import Start
from llenvs_ray_client.results import Json
from llenvs_ray_client.token_play import Completion, Sample, TokenPlayer, start_of

_Waiting = tuple[list[int], "Future[Completion]"]
_POLL_SECONDS = 0.005


def task_reward(*, task_reward: list[float | None], **_: Any) -> list[float | None]:
    """TRL leaves a rollout whose reward is None out of its group's mean."""
    return task_reward


class RolloutFunc:
    def __init__(self, output: str | Path, *, from_states: float = 0, save_states: bool = True) -> None:
        """`output` is the service's folder.

        `from_states` is the share of the groups that start at a balanced state of their task, not at its beginning.
        """
        self._output, self._from_states, self._save_states = output, from_states, save_states
        self._generation_seconds = 1.0

    def __call__(self, prompts: Sequence[Any], trainer: Any) -> Json:
        """The episodes are played in another thread. This one runs the model, on all prompts that are waiting."""
        waiting: queue.SimpleQueue[_Waiting] = queue.SimpleQueue()
        finished: list[Sample] = []
        stop: Future[None] = Future()
        with ThreadPoolExecutor(1) as thread:
            playing = thread.submit(asyncio.run, self._play_all(prompts, trainer, waiting, finished, stop))
            try:
                while self._generate(trainer, self._next_batch(waiting, lambda: len(prompts) - len(finished), playing)):
                    pass
            finally:
                stop.cancel()
        samples = playing.result()
        has_logprobs = trainer.use_vllm
        return {
            "prompt_ids": [each.prompt_ids for each in samples],
            "completion_ids": [each.response_ids for each in samples],
            "env_mask": [each.response_mask for each in samples],
            "logprobs": [each.logprobs or [None] * len(each.response_ids) for each in samples]
            if has_logprobs
            else None,
            "task_reward": [each.reward for each in samples],
            "rollout": [each.rollout for each in samples],
        }

    async def _play_all(
        self,
        prompts: Sequence[Any],
        trainer: Any,
        waiting: "queue.SimpleQueue[_Waiting]",
        finished: list[Sample],
        stop: "Future[None]",
    ) -> list[Sample]:
        """Cancelling `stop` ends the episodes."""
        context = getattr(trainer.model.config, "max_position_embeddings", math.inf) - (
            trainer.max_completion_length or 0
        )
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        player = TokenPlayer(tokenizer, trainer.chat_template_kwargs, max_context=context)
        shared: Start = {"revision": f"step-{trainer.state.global_step}", "save_states": self._save_states}

        async def generate(prompt: list[int], room: float) -> Completion:
            waiting.put((prompt, completion := Future[Completion]()))
            return await asyncio.wrap_future(completion)

        async def play(start: Start) -> Sample:
            finished.append(sample := await player.play(client, start | shared, generate))
            return sample

        async with AsyncClient.from_folder(self._output) as client:
            tasks = [asyncio.ensure_future(play(start)) for start in await self._starts(client, prompts, trainer)]
            asyncio.wrap_future(stop).add_done_callback(lambda _: everything.cancel())
            try:
                return await (everything := asyncio.gather(*tasks))
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _starts(self, client: AsyncClient, prompts: Sequence[Any], trainer: Any) -> list[Start]:
        starts, size = list(map(start_of, prompts)), trainer.num_generations
        if not (self._from_states and trainer.model.training):
            return starts
        if len(starts) % size:
            raise ValueError("With `from_states`, each process's batch must hold whole groups of `num_generations`.")
        draw, taken = (
            random.Random(f"{trainer.args.seed} {trainer.state.global_step} {trainer.args.process_index}"),
            set[str](),
        )
        for first in range(0, len(starts), size):
            if draw.random() < self._from_states and (task := starts[first].get("task")):
                states = await client.balanced_states(len(taken) + 1, task=task)
                if state_id := next((each.state_id for each in states if each.state_id not in taken), None):
                    starts[first : first + size] = [{"state_id": state_id}] * size
                    taken.add(state_id)
        return starts

    def _next_batch(
        self, waiting: "queue.SimpleQueue[_Waiting]", n_unfinished: Callable[[], int], playing: "Future[Any]"
    ) -> list[_Waiting]:
        """Wait for the slower episodes, but no longer than the model took. Some may not have a container yet."""
        batch: list[_Waiting] = []
        deadline = math.inf
        while not playing.done() and not (batch and (len(batch) >= n_unfinished() or time.monotonic() > deadline)):
            with suppress(queue.Empty):
                batch.append(waiting.get(timeout=_POLL_SECONDS))
                deadline = min(deadline, time.monotonic() + self._generation_seconds)
        return [each for each in batch if each[1].set_running_or_notify_cancel()]

    def _generate(self, trainer: Any, batch: list[_Waiting]) -> bool:
        """Return whether any process had a prompt. All processes must generate together, and equally many replies."""
        prompts, accelerator = [prompt for prompt, _ in batch], trainer.accelerator
        if accelerator.num_processes > 1:
            import torch

            size = int(accelerator.gather(torch.tensor([len(prompts)], device=accelerator.device)).max())
            prompts += [[trainer.eos_token_ids[0]]] * (size - len(prompts))
        if not prompts:
            return False
        began = time.monotonic()
        replies, logprobs, *_ = trainer._generate_single_turn(prompts, None, {}, 1)
        self._generation_seconds = time.monotonic() - began
        for number, (_, completion) in enumerate(batch):
            ids, limit = replies[number], trainer.max_completion_length or math.inf
            is_cut_off = len(ids) >= limit and ids[-1] not in trainer.eos_token_ids
            completion.set_result(Completion(ids, logprobs and logprobs[number], is_cut_off))
        return True
