"""What a snapshot of a container would miss right now."""

from dataclasses import dataclass

from llenvs_ray.core.files import script_text
from llenvs_ray.shell.sandbox import Sandbox
from llenvs_ray.shell.stage import IDLE


@dataclass(frozen=True)
class Probe:
    idle: bool
    """No process is running but the engine's own."""
    beyond_files: str | None
    """What a files-only snapshot would lose."""
    beyond_memory: str | None
    """What even a dump of the processes would lose."""


async def probe(sandbox: Sandbox) -> Probe:
    options = sandbox.stage.params.snapshot_options
    closes = "yes" if options and options.tcp_close else ""
    _, report = await sandbox.channel.call("script", script_text(__package__, "probe.sh"), IDLE[2], closes)
    findings = [line.partition(" ") for line in sorted(set(report.decode(errors="replace").splitlines()))]
    processes = [detail for kind, _, detail in findings if kind == "process"]
    outside = [detail for kind, _, detail in findings if kind == "outside"]
    losses = [f"running: {', '.join(processes[:10])}"] if processes else []
    losses += [detail for kind, _, detail in findings if kind != "process"]
    return Probe(not processes, "; ".join(losses) or None, "; ".join(outside) or None)
