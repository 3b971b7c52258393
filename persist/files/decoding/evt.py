"""Decodes a stream of Prophesee EVT2 or EVT3 words with eventcv, one block at a time.

eventcv decodes only complete files, so each block is written to an in-memory file, after a fixed header and
the words that restore the decoder's state. That bounds memory, and avoids two faults of eventcv 1.0.8: it
takes data that starts with `%` for a header line, and it resets the time at a repeated time-high word. Wraps
of the time are counted here, because they span blocks.
"""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, override

import numpy as np

from persist.array_types import Array
from persist.files.decoding.counters import CounterUnwrapper
from persist.system.memory import create_memory_file

# A view of eventcv's rows of four 64-bit integers.
_EVENT_DTYPE = np.dtype(
    {"names": list("xytp"), "formats": ["<u2", "<u2", "<i8", "i1"], "offsets": [0, 8, 16, 24], "itemsize": 32}
)
# eventcv drops the events outside the sensor size that it is given.
_MAX_SENSOR_SIZE = (65_535, 65_535)

# Word types, in the top four bits. EVT2 shares the last two.
_ADDRESS_Y = 0x0
_VECTOR_BASE_X = 0x3
_VECTOR_12 = 0x4
_VECTOR_8 = 0x5
_TIME_LOW = 0x6
_TIME_HIGH = 0x8
_OTHERS = 0xE  # ignored by the decoder


class EvtDecoder(ABC):
    word_dtype: ClassVar[str]
    _header: ClassVar[bytes]
    _type_shift: ClassVar[int]  # also the number of bits in a time-high value
    _time_low_bit_count: ClassVar[int]

    def __init__(self, eventcv: Any, resources: ExitStack) -> None:
        self._eventcv = eventcv
        self._descriptor = resources.enter_context(create_memory_file()).fileno()
        # eventcv selects the format by the file name's suffix.
        self._path = Path(
            resources.enter_context(tempfile.TemporaryDirectory(prefix="persist-")), "block.raw"
        )
        self._path.symlink_to(f"/proc/self/fd/{self._descriptor}")
        self._unwrapper = CounterUnwrapper(self._type_shift)
        self._time_high: int | None = None  # the last one, unwrapped

    @property
    def has_time_base(self) -> bool:
        """False until the first time-high word. Events before it have no time, and are dropped."""
        return self._time_high is not None

    def decode(self, words: Array) -> Iterator[Array]:
        """Yields the events of the stream's next `words`, which it overwrites."""
        word_types = words.view(np.uint8)[words.itemsize - 1 :: words.itemsize] >> 4
        indices = np.flatnonzero(word_types == _TIME_HIGH)
        time_highs = self._unwrapper.unwrap(words[indices] & ((1 << self._type_shift) - 1))
        previous = np.concatenate([[-1 if self._time_high is None else self._time_high], time_highs[:-1]])
        repeated = indices[time_highs == previous]
        words[repeated] = _OTHERS << self._type_shift
        word_types[repeated] = _OTHERS
        # Within a segment the time-high value neither wraps nor decreases.
        starts_segment = (time_highs < previous) | (
            time_highs >> self._type_shift != previous >> self._type_shift
        )
        boundaries = [0, *indices[starts_segment].tolist(), len(words)]
        first_time_highs = [self._time_high, *time_highs[starts_segment].tolist()]
        if len(time_highs):
            self._time_high = int(time_highs[-1])
        for (start, stop), time_high in zip(pairwise(boundaries), first_time_highs, strict=True):
            segment = words[start:stop]
            events = (
                self._decode_segment(segment, time_high) if time_high is not None and stop > start else None
            )
            self._update_state(segment, word_types[start:stop])
            if events is not None:
                yield events

    @abstractmethod
    def _get_state_words(self) -> list[int]:
        """Returns the words that restore all state but the time-high value."""

    @abstractmethod
    def _update_state(self, words: Array, word_types: Array) -> None: ...

    def _decode_segment(self, words: Array, time_high: int) -> Array:
        wrap_count, time_high_bits = divmod(time_high, 1 << self._type_shift)
        prefix = [_OTHERS << self._type_shift, _TIME_HIGH << self._type_shift | time_high_bits]
        parts: list[bytes | memoryview] = [
            self._header,
            np.array(prefix + self._get_state_words(), self.word_dtype).tobytes(),
            words.data,
        ]
        os.ftruncate(self._descriptor, os.pwritev(self._descriptor, parts, 0))
        rows = self._eventcv.load(str(self._path), sensor_size=_MAX_SENSOR_SIZE).numpy()
        events: Array = np.ascontiguousarray(rows, "<u8").reshape(-1).view(_EVENT_DTYPE)
        if wrap_count:
            events["t"] += wrap_count << (self._type_shift + self._time_low_bit_count)
        return events


class Evt2Decoder(EvtDecoder):
    """Each event word holds x, y and the low bits of the time, so the time-high value is the only state."""

    word_dtype = "<u4"
    _header = b"% evt 2.0\n% end\n"
    _type_shift = 28
    _time_low_bit_count = 6

    @override
    def _get_state_words(self) -> list[int]:
        return []

    @override
    def _update_state(self, words: Array, word_types: Array) -> None:
        pass


class Evt3Decoder(EvtDecoder):
    word_dtype = "<u2"
    _header = b"% evt 3.0\n% end\n"
    _type_shift = 12
    _time_low_bit_count = 12

    def __init__(self, eventcv: Any, resources: ExitStack) -> None:
        super().__init__(eventcv, resources)
        self._last_words: dict[int, int] = {}  # by word type

    @override
    def _get_state_words(self) -> list[int]:
        return list(self._last_words.values())

    @override
    def _update_state(self, words: Array, word_types: Array) -> None:
        types = word_types.tobytes()
        for word_type in (_ADDRESS_Y, _VECTOR_BASE_X, _TIME_LOW):
            if (index := types.rfind(word_type)) >= 0:
                self._last_words[word_type] = int(words[index])
        if types.rfind(_TIME_HIGH) > types.rfind(_TIME_LOW):
            self._last_words.pop(_TIME_LOW, None)
        if (base_word := self._last_words.get(_VECTOR_BASE_X)) is not None:
            # Each vector word advances x, which has 11 bits, by its width.
            later_types = word_types[types.rfind(_VECTOR_BASE_X) + 1 :]
            advance = 12 * np.count_nonzero(later_types == _VECTOR_12) + 8 * np.count_nonzero(
                later_types == _VECTOR_8
            )
            self._last_words[_VECTOR_BASE_X] = base_word & ~0x7FF | min(
                (base_word & 0x7FF) + int(advance), 0x7FF
            )
