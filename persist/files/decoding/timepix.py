"""What the Timepix3 formats share: the time scale, the batch's fields and the selection of a chip."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, override

import numpy as np

from persist.array_types import Array
from persist.files.decoding.reader import ParticleReader, make_records
from persist.files.decoding.streams import format_names

_FINE_TICK_NS = 25 / 16
_ALL_CHIPS = "all"


class Hits(NamedTuple):
    x: Array
    y: Array
    toa: Array  # time of arrival, in ticks of 25 ns
    fine_toa: Array  # to subtract, in ticks of 25/16 ns
    tot: Array  # time over threshold, in ticks of 25 ns
    chip: Array


class TimepixReader(ParticleReader):
    """Each chip is a stream, because its pixels are chip-local and the file does not give the chips' layout."""

    has_streams = True
    time_unit = "ns"
    sensor = (256, 256)

    @abstractmethod
    def _read_hits(self) -> Iterator[Hits]: ...

    @override
    def read_batches(self) -> Iterator[Array]:
        stream = self.options.stream
        chip_by_name: dict[str, int] = {}
        for hits in self._read_hits():
            if not len(hits.chip):
                continue
            is_single_chip = hits.chip.min() == hits.chip.max()
            chips = hits.chip[:1] if is_single_chip else np.unique(hits.chip)
            chip_by_name |= {f"chip{chip}": chip for chip in chips.tolist()}
            if stream is None and len(chip_by_name) > 1:
                raise self.file.make_error(
                    f"has hits of several chips: {format_names(sorted(chip_by_name))}; choose one with --stream, "
                    f"or --stream {_ALL_CHIPS} for chip-local pixels with a field `chip`"
                )
            fields = {
                "x": hits.x.astype(np.uint16, copy=False),
                "y": hits.y.astype(np.uint16, copy=False),
                "t": (hits.toa * 16 - hits.fine_toa) * _FINE_TICK_NS,  # exact in float64 for 6 days
                "tot": hits.tot.astype(np.uint16, copy=False),
            }
            if stream == _ALL_CHIPS:
                yield make_records(fields | {"chip": hits.chip.astype(np.uint8)})
            elif stream is None:
                yield make_records(fields)
            elif stream in chip_by_name:
                yield make_records(fields)[hits.chip == chip_by_name[stream]]
        if stream not in (None, _ALL_CHIPS, *chip_by_name):
            names = format_names([*sorted(chip_by_name), _ALL_CHIPS])
            raise self.file.make_error(f"has no hits in stream {stream!r}; give --stream one of {names}")
