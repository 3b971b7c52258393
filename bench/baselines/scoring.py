"""Contrast scores with NumPy, PyTorch, dv-processing and eventcv. Each function yields its named variants."""

from collections.abc import Generator

import numpy as np

from bench.harness.events import Score, Sensor
from bench.harness.workload import Array

type ScoreVariants = Generator[tuple[str, Score]]

FOCAL_LENGTH = 1000.0


def fill_columns(events: Array, columns: Array) -> Array:
    """Writes x, y and dt to the rows of `columns`. Baselines may assume that the events are valid and ordered."""
    columns[0] = events["x"]
    columns[1] = events["y"]
    np.multiply(events["t"] - events["t"][0], 1e-6, out=columns[2], casting="unsafe")
    return columns


def open_numpy(bank: Array, sensor: Sensor, events: Array) -> ScoreVariants:
    width, height = sensor
    matrices = bank[:, :2].astype(np.float32)
    pixel_count = width * height

    def score(events: Array) -> Array:
        columns = fill_columns(events, np.empty((3, len(events)), np.float32))
        scores = np.empty(len(bank))
        for index, matrix in enumerate(matrices):
            u, v = np.floor(matrix @ columns + np.float32(0.5)).astype(np.int32).view(np.uint32)
            cells = (v * width + u)[(u < width) & (v < height)]
            image = np.bincount(cells, minlength=pixel_count)
            scores[index] = image @ image / pixel_count - (len(cells) / pixel_count) ** 2
        return scores

    yield "bincount", score


def open_pytorch(bank: Array, sensor: Sensor, events: Array) -> ScoreVariants:
    """Uses the GPU if there is one. The variants differ in the number of images that are built at once."""
    import torch

    has_gpu = torch.cuda.is_available()
    device = "cuda" if has_gpu else "cpu"
    width, height = sensor
    pixel_count = width * height
    matrices = torch.tensor(bank[:, :2], dtype=torch.float32, device=device)
    staging = torch.empty((3, len(events)), pin_memory=has_gpu)
    one = torch.ones((1, 1), device=device)

    def build_variant(image_count: int) -> Score:
        def score(events: Array) -> Array:
            fill_columns(events, staging.numpy())
            columns = staging.to(device, non_blocking=True)
            variances = []
            for chunk in matrices.split(image_count):
                u, v = (chunk.reshape(-1, 3) @ columns).add_(0.5).floor_().view(len(chunk), 2, -1).unbind(1)
                is_inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
                cells = torch.where(is_inside, torch.add(u, v, alpha=width), pixel_count).long()
                images = torch.zeros((len(chunk), pixel_count + 1), device=device)
                images.scatter_add_(1, cells, one.expand_as(cells))
                variances.append(images[:, :pixel_count].var(1, correction=0))
            scores: Array = torch.cat(variances).cpu().numpy()
            return scores

        return score

    for image_count in (64, 256, 1024) if has_gpu else (2, 8):
        yield f"{device}, {image_count} at once", build_variant(image_count)


def open_dv_processing(bank: Array, sensor: Sensor, events: Array) -> ScoreVariants:
    """A camera that translates past a flat scene produces a constant velocity. Filling the store is not timed."""
    import dv_processing as dv

    store = dv.EventStore()
    for x, y, t, polarity in events.tolist():
        store.push_back(t, x, y, polarity > 0)
    start_us = int(events["t"][0])
    end_us = int(events["t"][-1]) + 1
    width, height = sensor
    camera = dv.camera.CameraGeometry(FOCAL_LENGTH, FOCAL_LENGTH, width / 2, height / 2, sensor)

    def score(_: Array) -> Array:
        scores = np.empty(len(bank))
        for index, matrix in enumerate(bank):
            compensator = dv.kinematics.MotionCompensator(camera, dv.EdgeMapAccumulator(sensor, 1 / 255))
            compensator.setConstantDepth(1.0)
            for time_us in (start_us - 1, end_us):
                pose = np.eye(4, dtype=np.float32)
                pose[:2, 3] = matrix[:2, 2] * (time_us - start_us) * 1e-6 / FOCAL_LENGTH
                compensator.accept(dv.kinematics.Transformationf(time_us, pose))
            compensator.accept(store)
            scores[index] = _compute_variance(compensator.generateFrame(start_us).image)
        return scores

    yield "MotionCompensator", score


def open_eventcv(bank: Array, sensor: Sensor, events: Array) -> ScoreVariants:
    """eventcv only votes bilinearly. Building the stream is not timed."""
    import eventcv

    table = np.stack([events[name].astype(np.int64) for name in "xytp"], 1)
    stream = eventcv.from_numpy(table, time_unit="us", sensor_size=sensor)
    velocities = (-bank[:, :2, 2]).tolist()

    def score(_: Array) -> Array:
        return np.array([_compute_variance(stream.iwe(velocity).numpy()) for velocity in velocities])

    yield "iwe", score


def _compute_variance(image: Array) -> float:
    """Several times faster than `image.var()`."""
    cells = image.reshape(-1).astype(np.float32, copy=False)
    return float(np.einsum("i,i", cells, cells) / cells.size - (np.einsum("i->", cells) / cells.size) ** 2)
