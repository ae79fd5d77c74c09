"""Starts a container, or a further process in one. These are requests to the fork server."""

import fcntl
import os
import socket
import termios
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, NoReturn

from llenvs_ray.runtimes.criu import restoring
from llenvs_ray.runtimes.criu.restoring import RestoreRequest
from llenvs_ray.runtimes.forkserver.link import Descriptor, Link
from llenvs_ray.runtimes.linux import kernel
from llenvs_ray.runtimes.linux.confinement import (
    Confinement,
    User,
    become_user,
    confine,
    find_user,
    fork_and_exec,
    run_program,
)
from llenvs_ray.runtimes.linux.filesystems import MountPlan, switch_root
from llenvs_ray.runtimes.linux.namespaces import KINDS, ContainerNamespaces, join_cgroups


class ContainerPlan(NamedTuple):
    namespaces: int
    """The flags for `unshare`. The user and network namespaces are not among them."""
    hostname: str
    sysctls: Mapping[str, str]
    files: MountPlan
    confinement: Confinement
    user: User | str
    """The first process's user. A name is looked up in the container."""
    ambient: int
    """The capabilities that this user keeps if it is not root, as a bit mask."""
    workdir: str
    input: str = os.devnull
    output: str = os.devnull
    """The files in the container that the first process reads from and prints to."""


class Command(NamedTuple):
    """A further process to run in a container."""

    argv: Sequence[str]
    streams: Sequence[Descriptor]
    """Its standard input, output and error."""
    user: User | str | None = None
    """Like the next two, this is as in `ContainerPlan`. The default is root."""
    ambient: int = 0
    workdir: str = "/"


def make_network(link: Link, flags: int) -> object:
    """Make a user namespace, a network namespace or both, and say so. Then carry out one more call inside them."""
    kernel.unshare(flags)
    if flags & os.CLONE_NEWNET:
        kernel.raise_loopback()
    link.send(None)
    return link.receive_call()


def start_container(
    link: Link,
    plan: ContainerPlan,
    root: Descriptor,
    joined: Sequence[Descriptor],
    cgroups: Sequence[str],
    first: Sequence[str] | RestoreRequest,
    attached: Command | None,
    pauses: bool,
) -> list[int]:
    """Return the ids of the first process and of the attached one.

    `root` is a detached mount, `joined` are the namespaces from `make_network` unless this process made them, and
    `cgroups` are the files through which to join the container's. `first` is the first process's command, or a dump to
    restore. With `pauses`, restored processes only go on once a message has been answered.
    """

    def before_resuming() -> None:
        if pauses:
            link.send(None)
            link.receive()

    node_proc = os.open("/proc", os.O_DIRECTORY)
    for file in cgroups:
        kernel.write_file(file, "0")
    for namespace in joined:
        os.setns(namespace)
    kernel.refuse_tracing()  # Until its exec, a child is a program of the node's inside the container.
    kernel.unshare_mounts()
    # CRIU makes the PID namespace of a restored container.
    kernel.unshare(plan.namespaces & ~os.CLONE_NEWNS & ~(os.CLONE_NEWPID * isinstance(first, RestoreRequest)))
    if plan.namespaces & os.CLONE_NEWUTS:
        socket.sethostname(plan.hostname)
    for name, value in plan.sysctls.items():
        kernel.write_file("sys/" + name.replace(".", "/"), value, node_proc)
    if isinstance(first, RestoreRequest):
        pid = restoring.restore(first, root, plan.files, node_proc, before_resuming)
        ContainerNamespaces(pid, node_proc).join("pid", "ipc", "time")
    else:
        pid = fork_and_exec(partial(_become_first_process, plan, root, first, node_proc))
    if not attached:
        return [pid]
    return [pid, fork_and_exec(partial(_become_command, attached, plan.confinement, node_proc))]


def execute(link: Link, pid: int, confinement: Confinement, command: Command) -> int:
    """Start a process in the container whose first process is `pid`, and return its id."""
    return fork_and_exec(partial(_become_command, command, confinement, _enter(pid)))


def run_interactively(link: Link, pid: int, confinement: Confinement, command: Command) -> int:
    """Like `execute`, but return the exit status. A command without streams gets a new terminal, which is sent back."""
    node_proc = _enter(pid)
    if not command.streams:
        terminal, inner = os.openpty()
        link.send(Descriptor(terminal))
        link.receive()  # The caller has set the terminal's size.
        os.close(terminal)
        command = command._replace(streams=[Descriptor(inner)] * 3)
    child = fork_and_exec(partial(_become_command, command, confinement, node_proc))
    for stream in set(command.streams):
        os.close(stream)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return status if status >= 0 else 128 - status


def _enter(pid: int) -> int:
    """Move to where this process's children are in the container. Return the node's /proc."""
    node_proc = os.open("/proc", os.O_DIRECTORY)
    container = ContainerNamespaces(pid, node_proc)
    join_cgroups(container.open_cgroups())
    container.join(*KINDS)
    container.enter_root()
    kernel.refuse_tracing()
    return node_proc


def _become_first_process(plan: ContainerPlan, root: int, argv: Sequence[str], node_proc: int) -> NoReturn:
    os.setsid()
    switch_root(root, plan.files, {})
    os.dup2(source := os.open(plan.input, os.O_RDWR), 0)
    output = source if plan.output == plan.input else os.open(plan.output, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(output, stream)
    confine(plan.confinement, node_proc)
    user = find_user(plan.user) if isinstance(plan.user, str) else plan.user
    os.makedirs(plan.workdir, exist_ok=True)
    os.chdir(plan.workdir)
    become_user(user, plan.ambient)
    run_program(argv, {"HOME": user.home} | plan.confinement.env)


def _become_command(command: Command, confinement: Confinement, node_proc: int) -> NoReturn:
    os.setsid()
    os.chdir("/")
    for number, stream in enumerate(command.streams):
        os.dup2(stream, number)
    with suppress(OSError):  # Only a new terminal can become the controlling one.
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    confine(confinement, node_proc)
    user = find_user(command.user) if isinstance(command.user, str) else command.user or User(0, 0, home="/root")
    os.chdir(command.workdir)
    become_user(user, command.ambient)
    run_program(command.argv, {"HOME": user.home} | confinement.env)
