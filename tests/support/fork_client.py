"""fork_client.py SOCKET PID_FD SCRIPT ARGUMENT...: has a fork server run a Python script in this process's place.

The script gets this process's streams, folder and variables. Its process id is written to PID_FD, unless that is `-`.
This process ends as the script does, and the script is killed if this process is. It has few imports, to start quickly.
"""

import marshal
import os
import signal
import socket
import sys

address, pid_fd, *argv = sys.argv[1:]
with socket.socket(socket.AF_UNIX) as server:
    server.connect(address)
    socket.send_fds(server, [b"."], [0, 1, 2])
    server.sendall(marshal.dumps((argv, os.getcwd(), dict(os.environ))))
    answers = server.makefile("rb")
    pid = answers.readline()
    if pid_fd != "-":
        os.write(int(pid_fd), pid)
    status = int(answers.readline())
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
os._exit(status)
