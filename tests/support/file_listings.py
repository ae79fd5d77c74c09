"""Compares the files of a container with those of its copy."""

from support.restore_lab import do

FILES = (
    r"find / -xdev \( -path /usr -o -path /proc -o -path /sys -o -path /dev \) -prune -o ! -name hostname"
    r" ! -name resolv.conf ! -name .containerenv -newer /usr/bin/bash -printf '%p %y %m %U %l %T@\n' | sort"
    "; cat /etc/passwd"
)
IN_APP = "WORKDIR /app\nRUN echo image >/app/f; mkdir /app/sub"


async def same_in_a_copy(lab, live, method, show=FILES):
    copy = await lab.copy(live, method)
    assert (await do(copy, show)).split("\n") == (await do(live, show)).split("\n")
    return copy
