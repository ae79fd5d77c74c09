"""Conditions of clusters that a test can put a process under."""

REFUSE_FLOCK = """
import fcntl, os
def flock(file, operation, real=fcntl.flock):
    if os.readlink(f"/proc/self/fd/{{file if isinstance(file, int) else file.fileno()}}").startswith("{folder}"):
        open("{folder}/refused", "a").close()
        raise OSError(524, "Unknown error 524")
    return real(file, operation)
fcntl.flock = flock
"""
"""A `sitecustomize` module under which a folder refuses `flock`, as a home folder does on NERSC's compute nodes."""
