"""The base class of readers for formats that do not fix the meaning of their columns."""

from abc import abstractmethod

from persist.array_types import Array
from persist.data.column_names import parse_column_name
from persist.files.column_layout import FloatColumn, choose_layout
from persist.files.decoding.polarity import STANDARD_POLARITY, detect_polarity_encoding
from persist.files.decoding.reader import ParticleReader, parse_sensor_size


class TabularReader(ParticleReader):
    _column_indices: dict[str, int]  # by role, in the order x, y, t, p
    _polarity_encoding = STANDARD_POLARITY

    @abstractmethod
    def _read_sample(self) -> list[FloatColumn]:
        """Returns the first values of every column."""

    def _select_columns(self, column_count: int, names: list[str] | None, separator_hint: str = "") -> None:
        """Sets `_column_indices` and `description`, and `time_unit` and `sensor` if the names state them."""
        if column_count < 3:
            raise self.file.make_error(
                f"has only {column_count} of the columns x, y and t; save all three{separator_hint}"
            )
        layout = choose_layout(self.file.path, column_count, self.options.roles, names, self._read_sample)
        self._column_indices = layout.indices
        if not self.options.polarity:
            self._column_indices.pop("p", None)
        self.description = f"columns {','.join(layout.roles)} ({layout.reason})"
        parsed_names = [parse_column_name(name) for name in names or []]
        if len(parsed_names) == column_count:
            x, y, t = (parsed_names[layout.indices[role]] for role in "xyt")
            self.time_unit = t.unit
            self.sensor = parse_sensor_size(x.extent, y.extent)
        else:
            self.time_unit = next((name.unit for name in parsed_names if name.role == "t"), None)

    def _select_polarity_encoding(self, first_values: Array) -> None:
        encoding = detect_polarity_encoding(first_values)
        if encoding is not None and encoding != STANDARD_POLARITY:
            self._polarity_encoding = encoding
            self.description += f"; polarity {encoding.off_value} is off and {encoding.on_value} is on"
