"""The interface between the scorer and its backends."""

from typing import NamedTuple, Protocol

from persist.array_types import Array
from persist.motion.backends.contrast import ContrastBackend, ContrastOptions

# The columns of a sorted window.
X_COLUMN, Y_COLUMN, DT_COLUMN, WEIGHT_COLUMN = range(4)


class ScoringOptions(NamedTuple):
    width: int
    height: int
    hot_pixel_mask: Array | None  # flat int32; None detects hot pixels in each window
    is_bilinear: bool
    has_polarity: bool


class EventColumns(NamedTuple):
    """Views of the caller's array, each of any real type and stride."""

    x: Array
    y: Array
    t: Array
    polarity: Array | None  # int8, -1 or +1
    seconds_per_tick: float


class SortedWindow(NamedTuple):
    """The events that are scored, sorted by sensor row."""

    row_starts: Array  # int32: row r has the events [row_starts[r], row_starts[r + 1])
    columns: Array  # float32, padded at the end; WEIGHT_COLUMN exists only with polarity
    span: float  # the largest dt


class WindowCounts(NamedTuple):
    """The window's other events were off the sensor or not finite."""

    event_count: int
    hot_event_count: int
    span: float


class ScoringBackend(Protocol):
    name: str
    device: str

    def load_window(self, events: EventColumns) -> None:
        """Starts to filter and sort `events`, which replace the previous window."""

    def compute_moments(self, parameters: Array) -> Array:
        """Returns (M, 2): the sum and the sum of squares of the image for each row of warp parameters."""

    def get_counts(self) -> WindowCounts:
        """Valid once `compute_moments` has returned."""

    def read_window(self) -> SortedWindow:
        """Returns the loaded window in host memory."""

    def create_contrast_backend(self, options: ContrastOptions) -> ContrastBackend:
        """Returns the estimator's backend on the same processor. It is closed with this one."""

    def close(self) -> None: ...
