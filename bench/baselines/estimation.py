"""Angular velocity by persist's own search on PyTorch, and by eventcv's."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from bench.baselines.scoring import fill_columns
from bench.harness.events import Sensor
from bench.harness.workload import Array
from persist.data.camera import Camera
from persist.motion.backends.base import ScoringBackend, WindowCounts
from persist.motion.backends.contrast import (
    BORDER_PX,
    HASH_RANGE,
    MARGIN_CELLS,
    SUBCELLS,
    Canvas,
    ContrastOptions,
    PixelCounts,
)
from persist.motion.estimator import Estimator
from persist.motion.warps.models import ROTATION

# Events in host memory and the last estimate, to the next estimate.
type EstimateRotation = Callable[[Array, Array | None], Array | None]


class _TorchBackend:
    """Both of the estimator's backends. It does not filter hot pixels, and it takes the events' times as sorted."""

    def __init__(self, sensor: Sensor) -> None:
        import torch

        self._torch = torch
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._sensor = sensor
        self._staging = torch.empty(0)
        taps = torch.tensor([1, 4, 6, 4, 1], device=self._device) / 16
        self._blur = torch.outer(taps, taps)[None, None]

    def create_contrast_backend(self, options: ContrastOptions) -> "_TorchBackend":
        assert options.ray_table is not None
        rays = np.pad(options.ray_table[1:-1, 1:-1], ((0, 0), (0, 0), (0, 1)), constant_values=1)
        self._rays = self._torch.tensor(rays, device=self._device)
        return self

    def read_window(self) -> None:
        raise NotImplementedError("the baseline renders no images")

    def upload_events(self, events: Array) -> None:
        if self._staging.shape != (3, len(events)):
            self._staging = self._torch.empty((3, len(events)), pin_memory=self._device == "cuda")
            self._order = self._torch.randperm(len(events), device=self._device)  # a sample is then a prefix
        columns = fill_columns(events, self._staging.numpy())
        self._counts = WindowCounts(len(events), 0, float(columns[2, -1]))
        self._columns = self._staging.to(self._device, non_blocking=True)[:, self._order]

    def get_counts(self) -> WindowCounts:
        return self._counts

    def load_window(self, event_count: int, span: float) -> None:
        self._x, self._y = self._columns[:2].long()
        self._event_rays = self._rays[self._y, self._x]
        self._times = self._columns[2] / span - 0.5

    def count_pixels(self) -> PixelCounts:
        torch = self._torch
        width, height = self._sensor
        image = torch.zeros((height, width), device=self._device)
        image.view(-1).scatter_add_(0, self._y * width + self._x, torch.ones_like(self._times))
        sums = [
            image.square().sum(),
            (image[:, 1:] * image[:, :-1]).sum(),
            (image[1:] * image[:-1]).sum(),
            (image[1:, 1:] * image[:-1, :-1] + image[1:, :-1] * image[:-1, 1:]).sum(),
            len(self._times) - image[BORDER_PX:-BORDER_PX, BORDER_PX:-BORDER_PX].sum(),
        ]
        return PixelCounts(*torch.stack(sums).tolist())

    def compute_contrasts(self, candidates: Array, canvas: Canvas, threshold: int) -> Array:
        images = self._vote(self._warp(candidates, canvas, threshold), canvas)
        contrasts: Array = self._apply_blur(images).square().sum((1, 2, 3)).cpu().numpy()
        return contrasts.astype(np.float64)

    def compute_gradient_moments(
        self, candidates: Array, canvas: Canvas, threshold: int, gradient_threshold: int
    ) -> Array:
        torch = self._torch
        positions = self._warp(candidates, canvas, threshold)
        image = self._apply_blur(self._apply_blur(self._vote(positions[:1], canvas)))[0, 0]
        positions = positions[:, : len(self._times) * gradient_threshold // HASH_RANGE]
        column, row = positions[0].round().long().unbind(1)
        v_slopes, u_slopes = torch.gradient(image)
        slopes = torch.stack([u_slopes[row, column], v_slopes[row, column]], 1)
        changes = 2 * ((positions[1:] - positions[0]) * slopes).sum(2)
        moments: Array = (changes @ changes.T).cpu().numpy().astype(np.float64)[np.tril_indices(3)]
        return moments

    def _warp(self, candidates: Array, canvas: Canvas, threshold: int) -> Any:
        """Returns (M, N, 2) in cells, clamped to the canvas. The rotation is of the second order only."""
        torch = self._torch
        count = len(self._times) * threshold // HASH_RANGE
        limits = (canvas.width - MARGIN_CELLS - 1) * SUBCELLS, (canvas.height - MARGIN_CELLS - 1) * SUBCELLS
        constants = np.array([*canvas[:4], *limits]) / SUBCELLS
        table = torch.tensor(np.append(constants, candidates), dtype=torch.float32, device=self._device)
        rotations = table[6:].view(-1, 1, 3) * self._times[:count, None]
        rays = self._event_rays[None, :count]
        first = torch.linalg.cross(rotations, rays)
        rotated = torch.add(rays + first, torch.linalg.cross(rotations, first), alpha=0.5)
        positions = torch.addcmul(table[2:4], rotated[..., :2] / rotated[..., 2:], table[:2])
        return positions.clamp_(min=MARGIN_CELLS).minimum(table[4:6])

    def _vote(self, positions: Any, canvas: Canvas) -> Any:
        torch = self._torch
        width = canvas.width
        corners = positions.floor()
        right, lower = (positions - corners).unbind(2)
        cells = torch.add(corners[..., 0], corners[..., 1], alpha=width).long()
        images = torch.zeros((len(positions), canvas.height * width), device=self._device)
        left = 1 - right
        upper = 1 - lower
        for offset, shares in {
            0: upper * left,
            1: upper * right,
            width: lower * left,
            width + 1: lower * right,
        }.items():
            images[:, offset:].scatter_add_(1, cells, shares)
        return images.view(-1, 1, canvas.height, width)

    def _apply_blur(self, images: Any) -> Any:
        """As channels of one image, the candidates take a depthwise kernel, which needs no tuning for each shape."""
        count = len(images)
        weights = self._blur.expand(count, -1, -1, -1)
        blurred = self._torch.nn.functional.conv2d(images.transpose(0, 1), weights, padding=2, groups=count)
        return blurred.transpose(0, 1)


def open_pytorch(sensor: Sensor, camera: Camera) -> EstimateRotation:
    backend = _TorchBackend(sensor)
    estimator = Estimator(ROTATION, sensor, camera, cast(ScoringBackend, backend))

    def estimate_rotation(events: Array, prior: Array | None) -> Array | None:
        backend.upload_events(events)
        estimator.load_window()
        estimate = estimator.estimate_motion(prior)
        return None if estimate.reason else estimate.values

    return estimate_rotation


def open_eventcv(sensor: Sensor, camera: Camera, **options: Any) -> EstimateRotation:
    """`options` are those of `contrast_maximise`."""
    import eventcv

    distortion = dict(zip(("k1", "k2", "p1", "p2", "k3"), camera.distortion, strict=False))
    its_camera = eventcv.Camera(camera.fx, camera.fy, camera.cx, camera.cy, **distortion)

    def estimate_rotation(events: Array, prior: Array | None) -> Array | None:
        table = np.stack([events[name].astype(np.int64) for name in "xytp"], 1)
        stream = eventcv.from_numpy(table, time_unit="us", sensor_size=sensor)
        initial = None if prior is None else prior.tolist()
        result = stream.contrast_maximise(model="rotation", camera=its_camera, initial=initial, **options)
        return np.array(result["params"])

    return estimate_rotation
