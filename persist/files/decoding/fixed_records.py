"""The base class of readers for files that are a header and then records of one size."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from persist.array_types import Array
from persist.files.decoding.reader import ParticleReader

BLOCK_BYTES = 1 << 18


class FixedRecordReader(ParticleReader):
    def _locate_records(self, header_size: int, dtype: DTypeLike) -> int:
        """Returns the number of complete records, and adds a truncation to `description`."""
        size = self.file.require_size("this format")
        self._record_dtype = np.dtype(dtype)
        self._header_size = header_size
        self._record_count, remainder = divmod(size - header_size, self._record_dtype.itemsize)
        if remainder:
            self._report_truncation(size - remainder)
        elif not self._record_count:
            self.description += f"; the file ends after its header, at byte {size:,}"
        return self._record_count

    def _read_records(self) -> Iterator[Array]:
        """Yields the complete records, in writable blocks."""
        block_length = max(BLOCK_BYTES // self._record_dtype.itemsize, 1)
        self.file.stream.seek(self._header_size)
        for start in range(0, self._record_count, block_length):
            records = np.empty(min(block_length, self._record_count - start), self._record_dtype)
            if self.file.stream.readinto(records.view(np.uint8).data) < records.nbytes:
                raise self.file.make_error("was truncated while being read; wait for its writer to finish")
            self.fraction = (start + len(records)) / self._record_count
            yield records
