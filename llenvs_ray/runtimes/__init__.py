"""Container runtimes. A new one implements `base.Runtime` and gets a line in `registry.RUNTIMES`."""
