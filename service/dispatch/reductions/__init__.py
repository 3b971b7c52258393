"""Readers with a reduction. Compiled code does a few particles at once, and Python does the rest in time slices."""
