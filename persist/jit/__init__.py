"""Compilation for the CPU. Only this package uses the internals of numba, CPython and NumPy."""
