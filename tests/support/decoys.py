"""Makes things that a container must not reach, and looks for them. It runs as a script, on the host or in a container.

`make NAME FOLDER` prints where its decoys are, and keeps them until it is terminated. `find JSON` prints the kinds of
those decoys that it reaches, and touches nothing else.
"""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

ADD_KEY, KEYCTL = {"x86_64": (248, 250), "aarch64": (217, 219)}[os.uname().machine]
JOIN, SEARCH, READ, INVALIDATE = 1, 10, 11, 21
KEYRINGS = {"session_key": -3, "user_key": -4}
syscall = ctypes.CDLL(None).syscall


def make(name, folder):
    Path(folder, name).write_text(name)
    addresses = {"socket": f"{folder}/{name}.sock", "abstract": f"\0{name}", "loopback": ("127.0.0.1", 0)}
    listeners = {kind: socket.socket(_family(kind)) for kind in addresses}
    for kind, listener in listeners.items():
        listener.bind(addresses[kind])
        listener.listen()
    keys = {
        kind: syscall(ADD_KEY, b"user", f"{name}-{kind}".encode(), b"decoy", 5, ring) for kind, ring in KEYRINGS.items()
    }
    found = {"name": name, "file": f"{folder}/{name}", **addresses, **keys}
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print(json.dumps(found | {"loopback": listeners["loopback"].getsockname()}), flush=True)
    signal.sigwait([signal.SIGTERM])
    for key in keys.values():
        syscall(KEYCTL, INVALIDATE, key)


def find(decoys):
    name, reached = decoys["name"], []
    if any(os.path.exists(root + decoys["file"]) for root in ("", "/proc/1/root", "/..")):
        reached.append("file")
    for kind in ("socket", "abstract", "loopback"):
        with socket.socket(_family(kind)) as client:
            if not client.connect_ex(tuple(decoys[kind]) if kind == "loopback" else decoys[kind]):
                reached.append(kind)
    if not subprocess.run(["pgrep", "-f", f"make {name}"], capture_output=True).returncode:
        reached.append("process")
    for kind, ring in KEYRINGS.items():
        is_found = syscall(KEYCTL, SEARCH, ring, b"user", f"{name}-{kind}".encode(), 0) > 0
        if is_found or (decoys[kind] > 0 and syscall(KEYCTL, READ, decoys[kind], None, 0) > 0):
            reached.append(kind)
    return reached


def join_new_session_keyring():
    assert syscall(KEYCTL, JOIN, None) > 0


def _family(kind):
    return socket.AF_INET if kind == "loopback" else socket.AF_UNIX


if __name__ == "__main__":
    make(*sys.argv[2:]) if sys.argv[1] == "make" else print(json.dumps(find(json.loads(sys.argv[2]))))
