"""What a consumer receives."""

from dataclasses import dataclass
from typing import Any

from persist.array_types import Array
from persist.protocol import messages


@dataclass(slots=True, eq=False)
class Block:
    """The projections, shape (N, M, 3), of N particles from position `first` of one producer's stream.

    `t0`, `sensor` and `time_unit` are as the producer declared them. `polarity` is +1 or -1 for each particle,
    if the producer pushed any. For a viewer, `missed` counts this producer's particles skipped just before.

    For a consumer with a reduction, `projections` is None, and `result` is what `Engine.reduce` would return.
    `len(block)` is N in either case.
    """

    projections: Array
    first: int
    bank_version: str
    polarity: Array | None
    producer: str
    t0: int | float | None
    sensor: tuple[int, int] | None
    time_unit: str | None
    missed: int = 0
    result: Any = None

    def __len__(self) -> int:
        return len(self.projections)

    def __bool__(self) -> bool:
        """A block without particles still carries a histogram's window."""
        return True

    def slice_particles(self, start: int, stop: int) -> "Block":
        """Returns a view of the particles with indices `start` to `stop`."""
        return Block(
            self.projections[start:stop],
            self.first + start,
            self.bank_version,
            None if self.polarity is None else self.polarity[start:stop],
            self.producer,
            self.t0,
            self.sensor,
            self.time_unit,
        )

    def __repr__(self) -> str:
        """Shows the shape of the projections, not their values."""
        fields = [f"producer={self.producer!r}", f"first={self.first}"]
        if self.projections is not None:
            fields.append(f"projections={self.projections.dtype}{list(self.projections.shape)}")
        if self.result is not None:
            fields.append(f"count={len(self)}, result={type(self.result).__name__}")
        fields.append(f"bank_version={self.bank_version!r}")
        if self.missed:
            fields.append(f"missed={self.missed}")
        return f"<Block {', '.join(fields)}>"


# A block or the end of a stream, after its sequence number. A plain tuple, since one is built for every block.
type Entry = tuple[int, Block | messages.Ended]
