"""QEMU guests on the disks that scripts/test-sites.sh builds. A guest can connect to nothing, and keeps no change."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support.model_server import unused_port
from support.paths import ROOT
from support.waiting import wait_for

DISKS, USER = ROOT / ".tools/sites", "llenvs-site"
BOOT_SECONDS = 300
# An emulated CPU is some twenty times slower than a real one.
PROLOGUE = """cd ~/llenvs-ray; export PATH=$PWD/.venv/bin:$PATH LLENVS_RAY_STALL_SECONDS=300 CI=true
export RAY_raylet_start_wait_time_s=600 RAY_worker_register_timeout_seconds=600 RAY_agent_register_timeout_ms=600000"""
PYTEST = "pytest -q -o timeout=1800 --durations=0 -p no:cacheprovider"


class Guest:
    def __init__(self, port, folder):
        self.qemu = None
        options = ["StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=error", "ConnectTimeout=30"]
        self._ssh = ["ssh", "-F/dev/null", f"-i{DISKS}/key", f"-p{port}", *(f"-o{option}" for option in options)]
        self.console = Path(folder) / "console.log"

    def is_up(self):
        return self._call("root", "systemctl is-system-running --wait; true").returncode == 0

    def power_off(self):
        self.qemu.kill()

    def as_root(self, script):
        return self._checked("root", script)

    def run(self, script):
        """Runs a script in the ordinary user's checkout, in a login session, and returns its output."""
        return self._checked(USER, f"{PROLOGUE}\n{script}")

    def _checked(self, user, script):
        done = self._call(user, f"set -e\n{script}")
        print(done.stdout)
        assert done.returncode == 0
        return done.stdout

    def _call(self, user, script):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run([*self._ssh, f"{user}@127.0.0.1", script], text=True, errors="replace", **streams)


@contextmanager
def booted(suite, *options):
    """`options` are further ones for QEMU."""
    port = unused_port()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        guest = Guest(port, folder)
        # Debian 13's kernel can crash if it patches its own code while another emulated CPU runs.
        accelerator = f"tcg,thread={'single' if suite == 'trixie' else 'multi'}"
        command = ["qemu-system-x86_64", "-accel", accelerator, "-cpu", "Westmere", "-smp", "2", "-m", "6144"]
        command += ["-display", "none", "-serial", f"file:{guest.console}", "-device", "virtio-rng-pci"]
        command += ["-nic", f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"]
        command += ["-kernel", f"{DISKS}/{suite}.kernel", "-initrd", f"{DISKS}/{suite}.initrd"]
        command += ["-no-reboot", "-append", "root=/dev/vda rw console=ttyS0 mitigations=off panic=-1"]
        command += options
        for disk in (suite, "home"):
            command += ["-drive", f"file={DISKS}/{disk}.ext4,format=raw,if=virtio,snapshot=on"]
        with subprocess.Popen(command) as qemu:
            guest.qemu = qemu
            try:
                wait_for(lambda: qemu.poll() is not None or guest.is_up(), BOOT_SECONDS)
                assert qemu.poll() is None, "QEMU did not start"
                yield guest
            finally:
                qemu.kill()
