"""Dumping and restoring one container's processes with CRIU, which runc calls."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llenvs_ray.core.errors import DumpRefusedError, RuntimeCallError
from llenvs_ray.runtimes.deadlines import STALL_SECONDS, StalledError, seconds_for
from llenvs_ray.runtimes.launchers import oci
from llenvs_ray.runtimes.launchers.runc import command
from llenvs_ray.runtimes.launchers.runc.dumps import UnpackedDump
from llenvs_ray.runtimes.launchers.spec_templates import CRIU_SETTINGS
from llenvs_ray.runtimes.programs import ENV, which

_ERROR = re.compile(r"Error \(.*?\): (?!rlimit: Can't setup)(.*)")  # CRIU carries on after an rlimit error.


@dataclass(frozen=True)
class Criu:
    session: str
    name: str
    bundle: Path
    """The folder of the container's OCI bundle."""
    flags: Sequence[str]
    """runc's global flags."""

    def dump(self, folder: Path, options: Sequence[str], *, tcp_close: bool) -> None:
        """Dump a running container, and leave it frozen at the instant of the dump. The caller thaws it.

        CRIU waits for good when it attaches to a stopped process that the freezer of cgroups v1 holds. So there it is
        not told of the freezer, and stops the processes one by one. The freezer takes over before it lets them go.
        """
        work, state = self._new_work_folder("checkpoint"), command.state(self.session, self.name)
        program, script = command.runc(self.session, *self.flags), []
        if freezer := state["cgroup_paths"].pop("freezer", None):
            (work / self.name).mkdir()
            (work / self.name / "state.json").write_text(json.dumps(state))
            program = ["runc", f"--root={work}", *self.flags]
            script = [f"echo FROZEN >{shlex.quote(freezer)}/freezer.state"]
        else:
            oci.call(program, "pause", [self.name], self.bundle)
        self._configure("post-dump", script, tcp_close)
        folder.mkdir(parents=True)

        def written() -> int:
            return sum(file.stat().st_size for parent in (work, folder) for file in parent.iterdir())

        arguments = [f"--image-path={folder}", "--leave-running", *options]
        self._call(program, "checkpoint", arguments, seconds=STALL_SECONDS, progress=written)

    def restore(self, dump: UnpackedDump, options: Sequence[str]) -> None:
        self._new_work_folder("restore")
        folders = [(self.bundle / "root").resolve() / path.relative_to("/") for path in dump.touched]
        self._configure("pre-resume", map(_restore_mtime_command, folders), dump.closes_tcp)
        arguments = [f"--image-path={dump.folder}", "--tcp-established", "--file-locks", *options]
        seconds = seconds_for(sum(file.stat().st_size for file in dump.folder.iterdir()))
        self._call(command.runc(self.session, *self.flags), "restore", arguments, seconds=seconds)

    def left_container_altered(self) -> bool:
        """Return whether the last dump stopped halfway, with changes to the container that only CRIU can undo."""
        log = self._log("checkpoint")
        return "Lock network" in log and "Unfreezing tasks" not in log

    def _new_work_folder(self, action: str) -> Path:
        shutil.rmtree(work := self.bundle / action, ignore_errors=True)
        work.mkdir()
        return work

    def _configure(self, moment: str, commands: Iterable[str], tcp_close: bool) -> None:
        """Have CRIU run `commands` at the hook `moment`, while it has all the container's processes stopped."""
        settings = ["tcp-close"] * tcp_close
        if text := "\n".join(commands):
            _write_script(self.bundle / "action", f'[ "$CRTOOLS_SCRIPT_ACTION" = {moment} ] || exit 0\nset -e\n{text}')
            settings.append(f"action-script {self.bundle / 'action'}")
        (self.bundle / CRIU_SETTINGS).write_text("".join(f"{line}\n" for line in settings))

    def _call(self, program: list[str], action: str, arguments: list[str], **deadline: Any) -> None:
        # CRIU keeps the files of a tmpfs with tar, whose default format cuts their times to seconds.
        variables = {"TAR_OPTIONS": "--format=posix"} | self._env_ignoring_system_config()
        arguments = [*arguments, f"--work-path={self.bundle / action}", self.name]
        try:
            oci.call(program, action, arguments, self.bundle, variables=variables, **deadline)
        except StalledError as error:
            raise StalledError(f"CRIU {action} failed: {error}") from error
        except RuntimeCallError as error:
            causes = _ERROR.findall(self._log(action))
            raise DumpRefusedError(f"CRIU {action} failed: {'; '.join(causes[:2]) or error}") from error

    def _env_ignoring_system_config(self) -> dict[str, str]:
        """Return variables under which CRIU reads only the engine's settings. Others could make it omit state."""
        defaults = (Path("/etc/criu/default.conf"), Path(ENV.get("HOME", "/"), ".criu/default.conf"))
        if "CRIU_CONFIG_FILE" not in ENV and not any(file.exists() for file in defaults):
            return {}
        (folder := self.bundle / "bin").mkdir(exist_ok=True)
        real = shlex.quote(which("criu") or "false")
        _write_script(folder / "criu", f'unset CRIU_CONFIG_FILE\nexec {real} --no-default-config "$@"')
        return {"PATH": f"{folder}:{ENV['PATH']}"}

    def _log(self, action: str) -> str:
        with suppress(OSError):
            return "".join(log.read_text(errors="replace") for log in (self.bundle / action).glob("*.log"))
        return ""


def _restore_mtime_command(folder: Path) -> str:
    seconds, nanoseconds = divmod(folder.stat().st_mtime_ns, 10**9)
    return f"touch -m -d @{seconds}.{nanoseconds:09} {shlex.quote(str(folder))}"


def _write_script(file: Path, text: str) -> None:
    file.write_bytes(os.fsencode(f"#!/bin/sh\n{text}\n"))
    file.chmod(0o700)
