"""Warps: functions that move an event to a position (u, v), given a candidate's parameters.

Each warp is one module, which both backends compile. Its `create_warp_function(fma)` returns the warp, given the
processor's fused multiply-add, which makes both processors round identically.

- `linear` is the warp of `Scorer`: any matrix on [x, y, dt].
- `translation` and `rotation` are the motion models of the estimator, which `models` lists.
"""
