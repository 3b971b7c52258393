"""Joins one session to its transports: reads the clock, passes messages both ways, and yields to wait."""
