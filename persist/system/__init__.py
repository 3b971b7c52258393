"""Operating-system helpers."""
