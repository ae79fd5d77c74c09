"""Harbor's own environments as a runtime. They offer an exec and no snapshots, so every state is restored by replay."""
