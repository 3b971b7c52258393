"""Compatibility tests for release 0.1.0, commit 4d62386. A failure here is a breaking change for users.

They use only documented names, and nothing from the rest of tests/, so that they survive any restructuring.
Later releases may add arguments, flags, keys, metrics and trailing message fields.
"""
