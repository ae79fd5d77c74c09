"""What must hold under Apptainer for a user without a subuid range."""

from support.jobs import JobRun, scripted
from support.refused_dumps import IS_GVISOR
from support.restore_lab import SERVER
from support.tasks import passes_if, write_task

APPTAINER = {"environment_type": "apptainer-hpc"}
INSTALL = r"""cd /tmp; mkdir -p p/DEBIAN repo
printf 'Package: p\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n' >p/DEBIAN/control
printf '#!/bin/sh -e\nuseradd service\ninstall -o service -g mail /dev/null /installed\n' >p/DEBIAN/postinst
chmod 755 p/DEBIAN/postinst; dpkg-deb -Znone -b p repo/p.deb
{ cat p/DEBIAN/control; echo Filename: p.deb; echo "Size: $(stat -c %s repo/p.deb)"
  echo "SHA256: $(sha256sum <repo/p.deb | cut -c -64)"; } >repo/Packages
rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] copy:/tmp/repo ./' >/etc/apt/sources.list
apt-get update && apt-get install -y p"""
"""Installs a package that gives a file to a user of its own, from a repository in the container."""
BRANCH = {"states": [1], "rollouts_per_state": 2, "policy": scripted()}


def _outcome(folder, test, command, *overrides, expect=0, **options):
    folder.mkdir()
    job = JobRun(folder, write_task(folder / "t", passes_if(test)), scripted(command), APPTAINER, branch=BRANCH)
    text = job.run(*overrides, expect=expect, **options)
    assert job.leftovers() == []
    methods = {row["restore_method"] for row in job.table("rollouts", kind="branch")}
    return job, text, ([row["value"] for row in job.table("values")], methods)


def check_packages_install_and_states_have_snapshots(folder, **options):
    test = f"[ -e /installed ] && [ $(wc -w </proc/self/uid_map) = 3 ] && ! {IS_GVISOR}"
    assert _outcome(folder / "apt", test, INSTALL, **options)[2] == ([1], {"snapshot_fs"})


def check_a_server_gets_an_exact_snapshot(folder, **options):
    ask = "cat </dev/tcp/127.0.0.1/7000"
    _, text, found = _outcome(folder / "server", f"{ask} | cmp - /kept", f"{SERVER}\n{ask} >/kept", **options)
    assert found == ([1], {"snapshot_exact"}) and "Moved to gVisor" in text


def check_a_second_user_is_real_or_refused_by_name(folder, **options):
    steps = "[ $(stat -c %U /mine) = nobody ]", "touch /mine; chown nobody /mine"
    _, text, found = _outcome(folder / "moved", *steps, **options)
    assert found == ([1], {"snapshot_exact"}) and "It needs several users" in text
    job, *_ = _outcome(folder / "kept", *steps, "branch.restore=snapshot_fs", expect=1, **options)
    (row,) = job.table("rollouts")
    assert (row["reward"], row["error"], row["blame"]) == (None, "needs_other_user", "unclear")
    assert "Task t needs several users: `chown`" in row["error_message"]
