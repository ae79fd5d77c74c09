"""From the steps of ATIF documents to turns that can be replayed."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from harbor.models.trajectories import ContentPart, Step, ToolCall, Trajectory

from llenvs_ray.core.records import ModelCall, Turn
from llenvs_ray.env.written_commands import NotReplayableError, written_command
from llenvs_ray.policies.model.replies import with_prompt
from llenvs_ray.policies.model.transport import Json
from llenvs_ray.policies.terminus.handoff import assistant, user
from llenvs_ray.policies.terminus.policy import as_memory, is_confirming
from llenvs_ray.policies.terminus.written import as_written
from llenvs_ray.sandbox.actions.keystrokes import keys_to_text
from llenvs_ray.tasks.harbor_internals import terminus_parser, terminus_prompt

_SHELL_TOOLS = {"bash", "bash_command", "shell", "execute_bash", "execute_command", "exec_command", "run_shell_command"}
_HARMLESS_ARGUMENTS = {"command", "cmd", "description", "timeout", "timeout_ms", "security_risk"}
_COMPLETE = "mark_task_complete"
_PARTS = ("Analysis: ", "Plan: ")
"""How a reply of Terminus-2's starts where Harbor has kept only its parts."""


def parser_of(document: Trajectory) -> str | None:
    """Terminus-2's, if that is the agent."""
    if document.agent.name != "terminus-2":
        return None
    return "xml" if (document.agent.extra or {}).get("parser") == "xml" else "json"


def text_of(content: str | list[ContentPart] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part.text or f"[{part.type}]" for part in content)
    return content or ""


class Transcript:
    def __init__(self, documents: Sequence[Trajectory]) -> None:
        self._form = parser_of(documents[0])
        self.turns: list[Turn] = []
        self.cut: str | None = None
        """Why the turns end before the trajectory does."""
        self._first_prompt: Json | None = None
        self._opening: list[Json] = []
        self._ids: list[int] = []
        self._is_whole_run = documents[0].agent.name == "harbor"
        self._uses_tools = any(step.tool_calls for document in documents for step in document.steps)
        self._awaits_answer = False
        """The last action has no observation, so a user's message that follows is its output."""
        for number, document in enumerate(documents):
            for place, step in enumerate(document.steps):
                is_context = step.is_copied_context and (number or not (step.observation or step.tool_calls))
                try:
                    if step.source == "agent" and not is_context:
                        self._take_action(step, document.steps[place + 1 : place + 2])
                    else:
                        self._take_message(step, is_context=bool(is_context))
                except NotReplayableError as error:
                    self.cut = f"step {step.step_id} {error}"
                    return

    def _take_action(self, step: Step, following: Sequence[Step]) -> None:
        if self._form:
            turns = [self._typed(step, self._form)]
        else:
            turns = list(_commands(step)) if step.tool_calls else [self._written(step, following)]
        is_given = bool(step.is_copied_context or (_is_exported(step) and (step.extra or {})["forced"]))
        turns[0] = replace(turns[0], calls=self._calls(step))
        self.turns += [replace(turn, forced=is_given) for turn in turns]
        self._awaits_answer = not step.observation

    def _take_message(self, step: Step, *, is_context: bool) -> None:
        message = text_of(step.message)
        if self._form and step.source != "system":
            self._opening.append(assistant(message) if step.source == "agent" else user(message))
        elif self.turns and step.source == "user" and not is_context:
            last = self.turns[-1]
            if self._awaits_answer:
                self.turns[-1], self._awaits_answer = replace(last, observation=message), False
            else:
                self.turns[-1] = replace(last, notice="\n\n".join(filter(None, [last.notice, message])))

    def _written(self, step: Step, following: Sequence[Step]) -> Turn:
        """A step without tool calls. Some agents write their command in the reply."""
        message, told, command = text_of(step.message), _observed(step), None
        if self._is_whole_run and _is_exported(step):
            raise NotReplayableError("is a whole run of an agent of Harbor's")
        if not _is_exported(step):
            answers = [text_of(each.message) for each in following if each.source == "user" and not self._uses_tools]
            command = written_command(message, told or "".join(answers), uses_tools=self._uses_tools)
        if not command:
            return Turn(message, told, None, invalid_action=True, imported=True)
        return Turn(command, told, None, reply=message, imported=True)

    def _typed(self, step: Step, form: str) -> Turn:
        message, told, calls = text_of(step.message), _observed(step), step.tool_calls or []
        confirming, context = bool(self.turns) and is_confirming(self.turns[-1]), self._context()
        if told.startswith(_complaints()):
            memory = as_memory({"confirming": True} if confirming else {}, context)
            return Turn(message, told, None, invalid_action=True, memory=memory, imported=True)
        commands = [_keystrokes(call) for call in calls if call.function_name != _COMPLETE]
        is_done = any(call.function_name == _COMPLETE for call in calls)
        if not (parsed := _parsed(form, message)):
            if not calls and message and not message.startswith(_PARTS) and not _is_exported(step):
                raise NotReplayableError(
                    "has no tool call and a reply that cannot be read, so what it ran is not known"
                )
            # Harbor kept only its parts. A model that was shown those would answer in the wrong form.
            message = as_written(form, message, commands, is_done)
        elif not calls and not _is_exported(step):
            commands, is_done = [(each.keystrokes, each.duration) for each in parsed.commands], parsed.is_task_complete
        action = keys_to_text(commands, submit=is_done and confirming)
        seconds = sum(command["duration"] for command in json.loads(action)["commands"])
        memory = as_memory({"confirming": True} if is_done and not confirming else {}, context)
        return Turn(action, told, None, seconds, message, action_type="keystrokes", memory=memory, imported=True)

    def _context(self) -> list[Json]:
        """The messages since the last action. After a handoff, they follow the first prompt."""
        opening, self._opening = self._opening, []
        self._first_prompt = self._first_prompt or next(iter(opening), None)
        return (
            [self._first_prompt, *opening]
            if self._first_prompt and opening[:1] not in ([], [self._first_prompt])
            else opening
        )

    def _calls(self, step: Step) -> tuple[ModelCall, ...]:
        # Harbor repeats the reply of some agents as its reasoning.
        reasoning = None if step.reasoning_content == text_of(step.message) else step.reasoning_content
        if not (metrics := step.metrics):
            return (ModelCall(reasoning=reasoning),) if reasoning else ()
        call = ModelCall(
            completion_token_ids=None if metrics.completion_token_ids is None else tuple(metrics.completion_token_ids),
            logprobs=None if metrics.logprobs is None else tuple(metrics.logprobs),
            prompt_tokens=metrics.prompt_tokens,
            completion_tokens=metrics.completion_tokens,
            reasoning=reasoning,
        )
        if ids := metrics.prompt_token_ids:
            call, self._ids = with_prompt(call, ids, self._ids), ids + (metrics.completion_token_ids or [])
        return (call,)


def _is_exported(step: Step) -> bool:
    """Whether `llenvs-ray export` wrote it. Then its tool calls are all that it ran."""
    return {"step", "exit_code", "forced"} <= (step.extra or {}).keys()


@cache
def _complaints() -> tuple[str, ...]:
    """How Terminus-2 starts to say that it ran nothing of a reply."""
    said = (
        terminus_prompt("Previous response had parsing errors", "\0", ""),
        terminus_prompt("NONE of the actions", "\0", "\0", "\0"),
    )
    return tuple(each.partition("\0")[0] for each in said)


def _observed(step: Step, call: ToolCall | None = None) -> str:
    """What answers one of several calls, or the whole step."""
    results = step.observation.results if step.observation else []
    if call and step.tool_calls:
        names = (call.tool_call_id, None) if call is step.tool_calls[-1] else (call.tool_call_id,)
        results = [result for result in results if result.source_call_id in names]
    return "\n".join(text_of(result.content) for result in results)


def _commands(step: Step) -> Iterator[Turn]:
    """A turn for each call, because each had a shell of its own."""
    message = text_of(step.message)
    for call in step.tool_calls or ():
        command = _command(call)
        reply = message if command in message else f"{message}\n```bash\n{command}\n```".lstrip()
        yield Turn(command, _observed(step, call), None, reply=None if reply == command else reply, imported=True)
        message = ""


def _command(call: ToolCall) -> str:
    arguments = {name: value for name, value in call.arguments.items() if value is not None}
    if call.function_name.lower() not in _SHELL_TOOLS:
        raise NotReplayableError(f"calls {call.function_name!r:.60}, which is no shell")
    if unknown := sorted(arguments.keys() - _HARMLESS_ARGUMENTS):
        raise NotReplayableError(f"gives its shell the argument {unknown[0]!r:.60}")
    match arguments.get("command", arguments.get("cmd")):
        case str(command):
            return command
        case list(words):
            return shlex.join(map(str, words))
    raise NotReplayableError("gives its shell no command")


def _keystrokes(call: ToolCall) -> tuple[str, float]:
    match call.function_name, call.arguments.get("keystrokes"), call.arguments.get("duration", 1):
        case "bash_command", str(keys), int(seconds) | float(seconds):
            return keys, seconds
    raise NotReplayableError(f"calls {call.function_name!r:.60} with no keystrokes and duration")


def _parsed(form: str, message: str) -> Any:
    if not message.startswith(_PARTS):
        with suppress(ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            return None if (parsed := terminus_parser(form).parse_response(message)).error else parsed
    return None
