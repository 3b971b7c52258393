"""Grows a default window, by joining consecutive ones, until it holds enough motion for an accurate estimate.

This happens where windows are scored, not where they are split, so the result does not depend on how far ahead
a live stream is read.
"""

import math
from dataclasses import replace

from persist.motion.search import Motion
from persist.motion.windows import Window, merge_windows

_MAX_PARTS = 8
_MIN_DISPLACEMENT_PX = 3.0
_TARGET_DISPLACEMENT_PX = 3.5  # a little more, so that the next attempt is usually the last
_FAST_DISPLACEMENT_PX = 10.0
_MAX_SLOW_SPAN_S = 0.05  # a longer window is not grown for having little motion
_MAX_UNSUPPORTED_SPAN_S = 0.5  # nor for having no estimate


class WindowGrower:
    """Takes windows from a `Windows` with `yields_empty_ends`, so that it holds no events when a run ends."""

    def __init__(self) -> None:
        self._parts: list[Window] = []  # full windows that have no final result yet
        self._required_part_count = 1
        self._was_fast = False  # the last estimate needed no growth, so a failure may be from too much motion
        self._run = 0
        self._index = 0
        self._has_reported_partial = False  # under `_index`

    def add_window(self, window: Window) -> Window | None:
        """Returns the window to score, or None if there is none yet. Pass a full one's result to `accept_motion`."""
        if window.run != self._run:
            self._run = window.run
            self._parts = []
            self._required_part_count = 1
            if self._has_reported_partial:
                self._advance_index()
        parts = [*self._parts, window]
        if window.partial:
            if not any(len(part.events) or part.late or part.stray for part in parts):
                return None
            self._has_reported_partial = True
        else:
            self._parts = parts
            if len(parts) < self._required_part_count:
                return None
        return replace(merge_windows(parts), index=self._index)

    def accept_motion(self, motion: Motion) -> bool:
        """Returns False if the window must grow first. It also sizes the next window."""
        part_count = len(self._parts)
        span_s = motion.window.span_s
        if motion.displacement_px is None:
            is_final = self._was_fast or span_s >= _MAX_UNSUPPORTED_SPAN_S or part_count == _MAX_PARTS
            required_count = 1 if is_final else 2 * part_count
        else:
            is_enough = motion.displacement_px >= _MIN_DISPLACEMENT_PX or span_s >= _MAX_SLOW_SPAN_S
            is_final = is_enough or part_count == _MAX_PARTS
            filled_fraction = max(motion.displacement_px / _TARGET_DISPLACEMENT_PX, span_s / _MAX_SLOW_SPAN_S)
            self._was_fast = motion.displacement_px >= _FAST_DISPLACEMENT_PX * part_count
            required_count = math.ceil(min(part_count / filled_fraction, _MAX_PARTS))
        self._required_part_count = min(required_count, _MAX_PARTS)
        if is_final:
            self._parts = []
            self._advance_index()
        return is_final

    def discard_window(self) -> None:
        """Call this if a full window cannot be scored, or its events would be joined to every later one."""
        self._parts = []
        self._advance_index()

    def _advance_index(self) -> None:
        self._index += 1
        self._has_reported_partial = False
