"""The prompts and replies of one episode, whose caller is the model.

If the machinery fails, the rollout goes on from its last snapshot and asks again. The caller need not notice: a prompt
that it has just answered gets the same answer, and one that it is still thinking about keeps its number.
"""

import time
from collections import deque
from collections.abc import Callable

from llenvs_ray.env.caller import Answer, Prompt
from llenvs_ray.groups.requests import ConflictError, Reply
from llenvs_ray.groups.results import NumberedPrompt

_REMEMBERED_ANSWERS = 2


class Dialogue:
    def __init__(self) -> None:
        self._open: tuple[Prompt, Callable[[Answer], None]] | None = None
        self._answered = deque[tuple[Prompt, Answer]](maxlen=_REMEMBERED_ANSWERS)
        self._number, self._asked_at = -1, 0.0

    @property
    def prompt(self) -> NumberedPrompt | None:
        """The prompt that waits for a reply."""
        return NumberedPrompt(**vars(self._open[0]), number=self._number) if self._open else None

    @property
    def seconds_waited(self) -> float:
        return time.monotonic() - self._asked_at if self._open else 0

    def ask(self, prompt: Prompt, send: Callable[[Answer], None]) -> None:
        for earlier, answer in self._answered:
            if earlier == prompt:
                send(answer)
                return
        if not self._open or self._open[0] != prompt:
            self._number, self._asked_at = self._number + 1, time.monotonic()
        self._open = prompt, send

    def reply(self, reply: Reply) -> None:
        """A reply to an earlier prompt is one that was sent twice, or has been overtaken. It is dropped."""
        if reply.number > self._number:
            raise ConflictError(f"The episode has no prompt with the number {reply.number} yet.")
        if self._open and reply.number == self._number:
            (prompt, send), self._open = self._open, None
            self._answered.append((prompt, answer := reply.answer))
            send(answer)
