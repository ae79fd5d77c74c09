"""A model behind an OpenAI-compatible chat endpoint, in text mode: one command per reply."""

import os
import re

import openai
from openai.types.chat import ChatCompletionMessageParam

from llenvs_ray.core.config import OpenAIConfig
from llenvs_ray.core.errors import ContextOverflowError, JobError, ModelError
from llenvs_ray.env.extraction import Extraction
from llenvs_ray.policies.base import Decision, View

SYSTEM_PROMPT = (
    "You are solving a task in a Linux terminal. End each reply with the next shell command. {form} "
    "You will be shown its output. {shell} You have {max_steps} replies in all. "
    "When the task is done, give only {keyword} as the command."
)
_FORM = "Put it in one ```bash block."
_SHELL = {
    "independent_exec": "Each command runs in a fresh shell.",
    "tmux_session": "The shell keeps its directory and variables between commands.",
}
_FENCE = re.compile(r"(`{3,})(.*)")
_OVERFLOW = re.compile(
    r"context[_ ](length|window|size)|maximum model length|prompt is too long|max_model_len", re.IGNORECASE
)


class OpenAIPolicy:
    def __init__(self, config: OpenAIConfig) -> None:
        self._config = config
        self._key = os.environ.get(config.api_key_env, "").strip()
        self._client = openai.AsyncOpenAI(
            base_url=config.base_url, api_key=self._key or "none", timeout=config.timeout_sec
        )

    async def act(self, view: View) -> Decision:
        config = self._config
        try:
            completion = await self._client.chat.completions.create(
                model=config.model,
                messages=self._messages(view),
                temperature=config.temperature,
                top_p=config.top_p,
                max_tokens=config.max_tokens or openai.omit,
                seed=view.seed,
            )
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            hint = f"Check `model`, `base_url` and the key in ${config.api_key_env}."
            raise JobError(f"{self._describe(error)} {hint}") from None
        except (openai.OpenAIError, ValueError) as error:
            if isinstance(error, openai.BadRequestError) and _OVERFLOW.search(error.response.text) and view.turns:
                raise ContextOverflowError(self._describe(error)) from None
            raise ModelError(self._describe(error)) from None
        try:
            reply = completion.choices[0].message.content or ""
        except (AttributeError, IndexError, TypeError):
            raise ModelError(f"The server at {config.base_url} sent no chat completion.") from None
        action = command_in(reply)
        return Decision(action, None if reply == action else reply)

    def _messages(self, view: View) -> list[ChatCompletionMessageParam]:
        params = view.params
        prompt = self._config.system_prompt or SYSTEM_PROMPT.format(
            form=Extraction(params).hint if params.answer_extractor else _FORM,
            shell=_SHELL[params.text_exec_mode],
            max_steps=params.max_steps,
            keyword=params.submit_keyword,
        )
        messages: list[ChatCompletionMessageParam] = [
            {"role": "system", "content": prompt},
            {"role": "user", "content": view.task.instruction},
        ]
        hidden = 0 if self._config.history is None else max(len(view.turns) - self._config.history, 0)
        if hidden:
            messages[1]["content"] = f"{view.task.instruction}\n\n[Your first {hidden} steps are not shown.]"
        for turn in view.turns[hidden:]:
            status = f"[exit code: {turn.exit_code}]" if turn.exit_code else ""
            shown = turn.observation if turn.observation.endswith(status) else f"{turn.observation}\n{status}"
            messages.append({"role": "assistant", "content": turn.said})
            messages.append({"role": "user", "content": shown})
        return messages

    def _describe(self, error: Exception) -> str:
        said = f"{error.status_code} {error.response.text}" if isinstance(error, openai.APIStatusError) else str(error)
        said = said.replace(self._key, "[redacted]") if self._key else said
        return f"The model server at {self._config.base_url} failed: {said[:500].rstrip('.')}."


def command_in(reply: str) -> str:
    """The last fenced block after any thinking, or without one the whole answer."""
    answer = reply.rpartition("</think>")[2].replace("\r\n", "\n")
    block: list[str] | None = None
    fences: list[str] = []
    for line in answer.split("\n"):
        fence = _FENCE.fullmatch(line.strip())
        if not fences:
            if fence and "`" not in fence[2]:
                block, fences = [], [fence[1]]
            continue
        assert block is not None
        if fence and fence[2]:  # A command can write Markdown that has blocks of its own.
            fences.append(fence[1])
        elif fence and len(fence[1]) >= len(fences[-1]):
            fences.pop()
        if fences:
            block.append(line)
    return (answer if block is None else "\n".join(block)).strip()
