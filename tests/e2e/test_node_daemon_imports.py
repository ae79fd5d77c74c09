"""The node daemon starts quickly, because it loads no third-party package."""

import subprocess
import sys

DAEMON_MODULES = """
daemon.__main__ images.sif_files launchers.spec_templates launchers.native.supervisor launchers.gvisor.launcher
forkserver.__main__ launchers.native.checkpoint_files launchers.podman.bind_mounts
launchers.podman.service_network launchers.compose.supervisor"""


def test_the_daemon_and_its_requests_import_only_the_standard_library():
    script = f"""
import sys
before = set(sys.modules)
for name in {DAEMON_MODULES.split()}:
    __import__(f"llenvs_ray.runtimes.{{name}}")
print(*{{name.partition(".")[0] for name in sys.modules.keys() - before}} - sys.stdlib_module_names)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["llenvs_ray"]
