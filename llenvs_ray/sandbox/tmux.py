"""`tmux_session`: one interactive bash in a tmux pane, whose state lasts from step to step.

A command is never typed. It is written to a file, and one fixed line that sources the file is typed. `pane.sh` is this
module's counterpart in the container.
"""

import re
import time
from collections.abc import Sequence

from llenvs_ray.core.errors import ContainerUnreachableError, SnapshotError, TaskError
from llenvs_ray.core.files import script_text
from llenvs_ray.runtimes.base import ENGINE_DIR
from llenvs_ray.sandbox.channel import Channel, ChannelResponse
from llenvs_ray.sandbox.output import KILLED_STATUS, MAX_CHARS, CommandResult, buffer_for
from llenvs_ray.sandbox.shell import INCOMPLETE_RESULT, ExecContext
from llenvs_ray.sandbox.syntax import is_incomplete, is_plain
from llenvs_ray.sandbox.terminal import Terminal

_PANE_SCRIPT = f"{ENGINE_DIR}/pane.sh"
_HOOKS = ("enter.sh", "leave.sh", "prompt.sh", "state.sh", "variables.sh", "names.sh", "settings.sh")
_TMUX_OPTIONS = ("-u", "-f", "/dev/null", "-S", f"{ENGINE_DIR}/shell/socket")
_ENTER = f"{{ \\builtin . {ENGINE_DIR}/enter.sh && :; }} 2>/dev/null\n"
_LEAVE = f"\n\n{{ \\builtin . {ENGINE_DIR}/leave.sh $? %s; }} 2>/dev/null\n"
SETTINGS_LINES = (b"declare -A BASH_CMDS", b"__llenvs_settings=")
"""The starts of the lines in a saved shell state that hold hashed commands and the result of `hooks/settings.sh`."""
_BIND = re.compile(r"""(^|[;&|{]|builtin)\s*bind\s+['"\\-]""", re.MULTILINE)
_SESSION_SETUP = (
    *(";", "pipe-pane", "-IO", f"exec bash {_PANE_SCRIPT} relay"),
    *(";", "set-option", "-g", "remain-on-exit", "on"),
    *(
        ";",
        "set-hook",
        "-g",
        "pane-died",
        f"run-shell 'echo #{{pane_dead_status}} >{ENGINE_DIR}/shell/ending' ; kill-server",
    ),
)
_QUIT_KEYS = ("Escape", "Escape", ":qa!", "Enter", "q")
_INTERRUPTS = (("C-c",), (), ("C-\\",), _QUIT_KEYS)
"""The keys that are tried in turn to interrupt a command. From the second try on, the shell also gets SIGINT."""
_INTERRUPT_WAIT = 0.7
_KILL_ATTEMPTS = 5
_START_TIMEOUT = 60
_RESTARTED_NOTE = "The shell exited and a new one was started. Its variables and directory are reset; files are kept."


class TmuxShell:
    def __init__(self, exec_context: ExecContext) -> None:
        self._exec_context = exec_context

    async def open(self, channel: Channel, state: bytes | None = None) -> None:
        self._channel = channel
        status, problem = await channel.call("prepare_pane", self._exec_context.user)
        if status:
            raise TaskError(f"`tmux_session` cannot start: {problem.decode(errors='replace').strip()}.")
        self.terminal = Terminal(channel, self._tmux)
        if (await channel.call("has_pane"))[0]:
            await self._start(state)
        else:  # The running shell may come from a snapshot by an older release, so its hooks are replaced.
            await channel.call("write", *_hook_files())
        await self.terminal.load_last_screen(state)

    async def type(self, keystrokes: Sequence[tuple[str, float]], max_chars: int) -> CommandResult:
        """Send each group of keys and then wait for its number of seconds. The result has no exit code."""
        await self._note_binding("".join(keys for keys, _ in keystrokes))
        text = await self.terminal.type(keystrokes, max_chars)
        await self._channel.check_intact()
        if text is not None:
            return CommandResult(text, None)
        await self._start(None)
        return CommandResult(await self.terminal.type((), max_chars) or "", None, _RESTARTED_NOTE)

    async def run(self, command: str, timeout: float, max_chars: int) -> CommandResult:
        if await is_incomplete(command):
            return INCOMPLETE_RESULT
        self._channel.watch_pane(response := ChannelResponse(buffer_for(max_chars)))
        await self._note_binding(command)
        files = ("nonce", response.nonce + "\n", "step", _ENTER + command + _LEAVE % ("plain" * is_plain(command)))
        failed, _ = await self._channel.call("start_step", *files)
        mark = "gone" if failed else await self._wait(response, timeout)
        text = response.finish().text(max_chars, terminal=True).replace(f"{ENGINE_DIR}/step: ", "")
        timed_out = mark is None
        if mark is None:
            mark = await self._interrupt(response.shell_pid)
        await self._channel.check_intact()
        if mark != "gone":
            return CommandResult(text, None if timed_out else int(mark))
        _, exit_status = await self._channel.call("fetch", "shell/ending", "20")
        status = int(exit_status) if exit_status.strip().isdigit() else KILLED_STATUS
        await self._start(None)
        return CommandResult(text, None if timed_out else status, _RESTARTED_NOTE)

    async def state(self) -> bytes:
        _, state = await self._channel.call("fetch", "shell/state", str(MAX_CHARS))
        if not state.endswith(b"# complete\n"):
            raise SnapshotError(f"the shell's directory was moved or removed, or its state is over {MAX_CHARS} bytes")
        return await self.terminal.state() + state

    async def _start(self, state: bytes | None) -> None:
        await self._channel.call(
            "write", "pane.sh", script_text(__package__, "pane.sh"), *_hook_files(), "restore", state or b""
        )
        # The trailing "/." keeps tmux from reading a final ";" in the name as the end of its command.
        launch = ("bash", _PANE_SCRIPT, "launch", self._exec_context.cwd.rstrip("/") + "/.")
        new_session = ("new-session", "-d", "-x", "200", "-y", "50", *launch)
        for _ in range(2):  # The second try skips a login profile that exited or hung in the first.
            await self._channel.call("clear_pane")
            response = await self._expect(ChannelResponse(begun=True))
            has_started = await self._tmux(*new_session, *_SESSION_SETUP) is not None
            await self._channel.call("forget_login")
            mark = await self._wait(response, _START_TIMEOUT) if has_started else "gone"
            if mark is None:
                await self._stop(response)
            elif mark != "gone":
                return
        shown = response.finish().text(500, terminal=True)
        raise ContainerUnreachableError(f"The tmux session did not reach a prompt. Its pane shows: {shown!r}")

    async def _note_binding(self, text: str) -> None:
        """Tell the probe that `bind` was used. Bindings are not saved, as bash cannot reload all that it lists."""
        if _BIND.search(text):
            await self._channel.call("write", "shell/binds", "")

    async def _interrupt(self, shell_pid: str) -> str:
        """Return to a prompt by the mildest means that works. The shell that runs the step is killed last."""
        response, shell_pid = (
            await self._expect(ChannelResponse(begun=True)),
            shell_pid if shell_pid.isdecimal() else "",
        )
        for keys in _INTERRUPTS:
            if keys is not _INTERRUPTS[0]:
                await self._channel.call("interrupt_shell", shell_pid)
            if keys is _QUIT_KEYS:
                await self._channel.call("write", "nonce", response.nonce + "\ntyped\n")
            if keys:
                await self._tmux("send-keys", *keys)
            if mark := await self._wait(response, _INTERRUPT_WAIT):
                return mark
        for spared in [shell_pid] * _KILL_ATTEMPTS + [""] * 2:
            await self._channel.call("interrupt_shell", spared)
            await self._channel.call("kill_foreground", spared)
            if mark := await self._wait(response, _INTERRUPT_WAIT):
                return mark
        await self._stop(response)
        return "gone"

    async def _stop(self, response: ChannelResponse) -> None:
        await self._tmux("kill-server")
        await self._wait(response, _INTERRUPT_WAIT)

    async def _wait(self, response: ChannelResponse, timeout: float) -> str | None:
        """Wait for the pane's end mark. tmux is woken meanwhile, because it can miss its pane's exit."""
        deadline, pause = time.monotonic() + timeout, 0.05
        while (mark := await response.status(min(pause, deadline - time.monotonic()))) is None:
            if time.monotonic() >= deadline:
                break
            await self._channel.call("wake_tmux")
            pause = min(2 * pause, 1)
        return mark

    async def _expect(self, response: ChannelResponse) -> ChannelResponse:
        """Direct the pane's output to `response`, and make the shell put that response's nonce in its marks."""
        self._channel.watch_pane(response)
        await self._channel.call("write", "nonce", response.nonce + "\n")
        return response

    async def _tmux(self, *arguments: str) -> str | None:
        """Run a tmux command, and return its output, or None if it failed."""
        status, output = await self._channel.execute(
            ["tmux", *_TMUX_OPTIONS, *arguments],
            timeout=_START_TIMEOUT,
            user=self._exec_context.user,
            cwd=ENGINE_DIR,
            env=self._exec_context.env,
        )
        return output.text(exact=True) if status == 0 else None


def _hook_files() -> list[str]:
    """Return the arguments of the channel's `write`: each hook's file name, followed by its content."""
    return [part for name in _HOOKS for part in (name, script_text(__package__, f"hooks/{name}"))]
