"""Latency and throughput of persist and its baselines: `python -m bench --help`."""
