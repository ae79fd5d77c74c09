"""Runs a verifier inside a container, where the processes that the policy left there cannot reach it.

The verifier shares the container's files, processes and network. It has a mount namespace of its own, in which
`/tests` and `/logs/verifier` are other directories. It also holds one useless capability that the container lacks, so
the kernel's ptrace check keeps every other process out of its `/proc/PID/root`, `fd`, `cwd`, `environ` and `mem`.

All of this is set up from outside, by a helper process. No program of the container's takes part, and neither does the
held channel, whose pipes the policy can write to.
"""
