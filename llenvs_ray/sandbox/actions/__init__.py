"""Running a policy's action in a sandbox: a shell command in text mode, or a list of calls in tool mode."""
