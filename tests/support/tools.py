"""A tools folder whose CRIU a test chooses."""

import platform

from llenvs_ray.runtimes.programs import which


def tools_with_criu(folder, script):
    """Returns the variables under which CRIU is this bash script. In the script, `$criu` is the real one."""
    (programs := folder / "tools" / platform.machine() / "bin").mkdir(parents=True)
    (programs / "runsc").symlink_to(which("runsc"))
    (programs / "criu").write_text(f"#!/bin/bash\ncriu='{which('criu')}'\n{script}\n")
    (programs / "criu").chmod(0o755)
    return {"LLENVS_RAY_TOOLS": str(folder / "tools")}
