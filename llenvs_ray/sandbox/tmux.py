"""`tmux_session`: one interactive bash in a tmux pane, whose state lasts from step to step.

A command is never typed. It is written to a file, and one fixed line that sources the file is typed. `pane.sh` is the
other half of this module.
"""

import re
import time
from collections.abc import Sequence

from llenvs_ray.core.errors import ContainerUnreachableError, SnapshotError, TaskError
from llenvs_ray.core.files import script_text
from llenvs_ray.sandbox.channel import ENGINE_DIR, Channel, Reply
from llenvs_ray.sandbox.output import KILLED_STATUS, MAX_CHARS, CommandResult, clip_for
from llenvs_ray.sandbox.shell import INCOMPLETE, ExecContext
from llenvs_ray.sandbox.syntax import is_incomplete, is_plain
from llenvs_ray.sandbox.terminal import Terminal

_PANE = f"{ENGINE_DIR}/pane.sh"
_HOOKS = ("enter.sh", "leave.sh", "prompt.sh", "state.sh", "variables.sh", "names.sh", "settings.sh")
_TMUX = ("-u", "-f", "/dev/null", "-S", f"{ENGINE_DIR}/shell/socket")
_ENTER = f"{{ \\builtin . {ENGINE_DIR}/enter.sh && :; }} 2>/dev/null\n"
_LEAVE = f"\n\n{{ \\builtin . {ENGINE_DIR}/leave.sh $? %s; }} 2>/dev/null\n"
SETTINGS_LINES = (b"declare -A BASH_CMDS", b"__llenvs_settings=")
"""These start the lines of a shell's state that hold its hashed commands, and what `hooks/settings.sh` found."""
_BIND = re.compile(r"""(^|[;&|{]|builtin)\s*bind\s+['"\\-]""", re.MULTILINE)
_WIRING = (
    *(";", "pipe-pane", "-IO", f"exec bash {_PANE} relay"),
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
"""The keys to send, in turn. From the second turn on, the shell itself gets SIGINT too."""
_INTERRUPT_WAIT = 0.7
_KILLS = 5
_START_TIMEOUT = 60
_RESTARTED = "The shell exited and a new one was started. Its variables and directory are reset; files are kept."


class TmuxShell:
    def __init__(self, exec_context: ExecContext) -> None:
        self._seat = exec_context

    async def open(self, channel: Channel, state: bytes | None = None) -> None:
        self._channel = channel
        status, problem = await channel.call("prepare_pane", self._seat.user)
        if status:
            raise TaskError(f"`tmux_session` cannot start: {problem.decode(errors='replace').strip()}.")
        self.terminal = Terminal(channel, self._tmux)
        if (await channel.call("has_pane"))[0]:
            await self._start(state)
        else:  # The shell may be from a snapshot that an older version took.
            await channel.call("write", *_hook_files())
        await self.terminal.take_up(state)

    async def type(self, keystrokes: Sequence[tuple[str, float]], max_chars: int) -> CommandResult:
        """Send each, and wait its seconds. No exit code is known."""
        await self._note_binding("".join(keys for keys, _ in keystrokes))
        text = await self.terminal.type(keystrokes, max_chars)
        await self._channel.check_intact()
        if text is not None:
            return CommandResult(text, None)
        await self._start(None)
        return CommandResult(await self.terminal.type((), max_chars) or "", None, _RESTARTED)

    async def run(self, command: str, timeout: float, max_chars: int) -> CommandResult:
        if await is_incomplete(command):
            return INCOMPLETE
        self._channel.watch_pane(reply := Reply(clip_for(max_chars)))
        await self._note_binding(command)
        files = ("nonce", reply.nonce + "\n", "step", _ENTER + command + _LEAVE % ("plain" * is_plain(command)))
        failed, _ = await self._channel.call("start_step", *files)
        word = "gone" if failed else await self._wait(reply, timeout)
        text = reply.finish().text(max_chars, terminal=True).replace(f"{ENGINE_DIR}/step: ", "")
        timed_out = word is None
        if word is None:
            word = await self._interrupt(reply.shell_pid)
        await self._channel.check_intact()
        if word != "gone":
            return CommandResult(text, None if timed_out else int(word))
        _, ending = await self._channel.call("fetch", "shell/ending", "20")
        status = int(ending) if ending.strip().isdigit() else KILLED_STATUS
        await self._start(None)
        return CommandResult(text, None if timed_out else status, _RESTARTED)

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
        pane = (
            "new-session",
            "-d",
            "-x",
            "200",
            "-y",
            "50",
            "bash",
            _PANE,
            "launch",
            self._seat.cwd.rstrip("/") + "/.",
        )
        for _ in range(2):  # The second start passes over a profile that ended or hung the first.
            await self._channel.call("clear_pane")
            reply = await self._expect(Reply(begun=True))
            has_started = await self._tmux(*pane, *_WIRING) is not None
            await self._channel.call("forget_login")
            word = await self._wait(reply, _START_TIMEOUT) if has_started else "gone"
            if word is None:
                await self._stop(reply)
            elif word != "gone":
                return
        shown = reply.finish().text(500, terminal=True)
        raise ContainerUnreachableError(f"The tmux session did not reach a prompt. Its pane shows: {shown!r}")

    async def _note_binding(self, text: str) -> None:
        """Bash cannot read back all the key bindings that it lists, so the probe reports that there are some."""
        if _BIND.search(text):
            await self._channel.call("write", "shell/binds", "")

    async def _interrupt(self, shell_pid: str) -> str:
        """Get back to a prompt, by the mildest means that works. The shell that runs the step is spared longest."""
        reply, shell_pid = await self._expect(Reply(begun=True)), shell_pid if shell_pid.isdecimal() else ""
        for keys in _INTERRUPTS:
            if keys is not _INTERRUPTS[0]:
                await self._channel.call("interrupt_shell", shell_pid)
            if keys is _QUIT_KEYS:
                await self._channel.call("write", "nonce", reply.nonce + "\ntyped\n")
            if keys:
                await self._tmux("send-keys", *keys)
            if word := await self._wait(reply, _INTERRUPT_WAIT):
                return word
        for spared in [shell_pid] * _KILLS + [""] * 2:
            await self._channel.call("interrupt_shell", spared)
            await self._channel.call("kill_foreground", spared)
            if word := await self._wait(reply, _INTERRUPT_WAIT):
                return word
        await self._stop(reply)
        return "gone"

    async def _stop(self, reply: Reply) -> None:
        await self._tmux("kill-server")
        await self._wait(reply, _INTERRUPT_WAIT)

    async def _wait(self, reply: Reply, timeout: float) -> str | None:
        deadline, pause = time.monotonic() + timeout, 0.05
        while (word := await reply.status(min(pause, deadline - time.monotonic()))) is None:
            if time.monotonic() >= deadline:
                break
            await self._channel.call("wake_tmux")
            pause = min(2 * pause, 1)
        return word

    async def _expect(self, reply: Reply) -> Reply:
        """Make `reply` the one that the pane's marks are for."""
        self._channel.watch_pane(reply)
        await self._channel.call("write", "nonce", reply.nonce + "\n")
        return reply

    async def _tmux(self, *arguments: str) -> str | None:
        """Its output, or None if it failed."""
        exec_context = self._seat
        status, output = await self._channel.execute(
            ["tmux", *_TMUX, *arguments],
            timeout=_START_TIMEOUT,
            user=exec_context.user,
            cwd=ENGINE_DIR,
            env=exec_context.env,
        )
        return output.text(exact=True) if status == 0 else None


def _hook_files() -> list[str]:
    """Each name, followed by its content."""
    return [part for name in _HOOKS for part in (name, script_text(__package__, f"hooks/{name}"))]
