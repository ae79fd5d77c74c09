"""Container runtimes.

`base` holds the Protocols that the rest of the engine uses, and `registry` opens a runtime by name. The engine's own
runtimes are all a `local.LocalRuntime`, which combines an image provider (`images`), a root filesystem (`rootfs`) and a
launcher (`launchers`) around a node daemon (`daemon`). `harbor` adapts Harbor's environments to the same Protocols.
"""
