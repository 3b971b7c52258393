"""Process-level support for the commands: signals, child processes, pacing and imports."""
