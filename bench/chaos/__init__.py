"""Faults at seeded times under load, and an audit of every particle: `python -m bench.chaos --help`."""
