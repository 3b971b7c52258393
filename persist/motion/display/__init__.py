"""Presents results as a plot or on the live page."""
