"""Runs a command in a container: `enter.py PID SETTINGS ARGV...`.

`apptainer exec` cannot do this: it can only join an instance, whose first process is Apptainer's and not the task's.
This file runs as a script, and so imports nothing from the package.
"""

import ctypes
import json
import os
import signal
import sys

_PR_SET_DUMPABLE, _PR_CAPBSET_DROP = 4, 24


def enter(pid: str, settings_file: str, argv: list[str]) -> int:
    with open(settings_file, "rb") as file:
        settings = json.load(file)
    prctl, root = ctypes.CDLL(None).prctl, os.open(f"/proc/{pid}/root", os.O_DIRECTORY)
    paths = [
        (f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}") for kind in ("user", "ipc", "uts", "net", "pid", "mnt")
    ]
    for namespace in [os.open(theirs, os.O_RDONLY) for theirs, ours in paths if not os.path.samefile(theirs, ours)]:
        os.setns(namespace)
        os.close(namespace)
    os.chdir(root)
    os.close(root)
    os.chroot(".")
    for capability in set(range(64)) - set(settings["capabilities"]):
        prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
    prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # Until its exec, the child is a program of the host's.
    if child := os.fork():  # Only a child is in the new PID namespace.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for stream in (0, 1, 2):
            os.close(stream)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not os.isatty(0):
        os.setsid()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # `execvpe` would import modules, and Python's files are outside this root.
    for folder in settings["env"]["PATH"].split(":"):
        if os.access(program := os.path.join(folder, argv[0]), os.X_OK):
            os.execve(program, argv, settings["env"])
    return 127


if __name__ == "__main__":
    os._exit(enter(sys.argv[1], sys.argv[2], sys.argv[3:]))
