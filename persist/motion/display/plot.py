"""Figures for a paper: one window's pictures, and the estimates against time."""

import math
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from persist.errors import InputError, format_install_hint
from persist.motion.display.images import compute_full_scale
from persist.motion.search import Motion
from persist.motion.warps.models import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DPI = 150
_TRUETYPE = 42  # matplotlib's default is Type 3, which many publishers refuse
_MAX_MARKED_WINDOWS = 100  # more windows than this are drawn as a line in a band, not as points with bars
_TITLE_WIDTH = 44  # in characters
_MAX_PLOTTED_STREAMS = 10


class HistoryPoint(NamedTuple):
    start_s: float  # on the stream's clock
    span_s: float
    estimate: tuple[float, ...] | None
    uncertainty: float | None


def validate_plot_path(path: Path, option: str) -> None:
    """Raises before any scoring if the figure could not be written to `path`."""
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise InputError(f"{option} needs matplotlib; {format_install_hint('plots')}") from None
    if path.suffix.lower() not in (".png", ".pdf", ".svg") or path.is_dir():
        raise InputError(f"{option} {path} is not an image file name; end it in .png, .pdf or .svg")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the directory {path.parent} does not exist; create it first")


def _create_figure(width_inches: float, height_inches: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width_inches, height_inches), dpi=_DPI, layout="constrained")


def _save_figure(figure: "Figure", path: Path) -> None:
    import matplotlib

    with matplotlib.rc_context({"pdf.fonttype": _TRUETYPE}):
        figure.savefig(path)


def save_window_plot(motion: Motion, path: Path) -> None:
    """Draws the raw image, the sharpened image and the scores. `motion` must have images."""
    figure = _create_figure(12, 3.6)
    raw_axes, sharpened_axes, score_axes = figure.subplots(1, 3)
    _draw_images(motion, raw_axes, sharpened_axes)
    _draw_scores(motion, score_axes)
    _save_figure(figure, path)


def _describe_result(motion: Motion) -> str:
    if motion.estimate is not None and motion.uncertainty is not None:
        decimals = max(1 - math.floor(math.log10(motion.uncertainty)), 0)  # two digits of the uncertainty
        values = ", ".join(f"{value:z.{decimals}f}" for value in motion.estimate)
        return f"Sharpened by\n({values}) ± {motion.uncertainty:.{decimals}f} {motion.model.unit}"
    return (
        f"No estimate:\n{motion.reason}" if motion.matrix is None else f"Sharpened by matrix {motion.matrix}"
    )


def _wrap_title(line: str) -> str:
    return textwrap.fill(line, _TITLE_WIDTH)


def _draw_images(motion: Motion, raw_axes: "Axes", sharpened_axes: "Axes") -> None:
    assert motion.raw_image is not None and motion.image is not None
    full_scale = compute_full_scale(motion.image)
    is_signed = motion.raw_image.min() < 0
    colormap = "RdBu_r" if is_signed else "gray_r"
    for axes, image in ((raw_axes, motion.raw_image), (sharpened_axes, motion.image)):
        axes.imshow(image, cmap=colormap, vmin=-full_scale if is_signed else 0, vmax=full_scale)
        axes.set(xlabel="x (px)", ylabel="y (px)")
    window = motion.window
    title = f"Window {window.index}:\n{motion.coarse.events:,} events in {window.span_s * 1000:,.1f} ms"
    raw_axes.set_title(title, fontsize="medium")
    sharpened_axes.set_title(
        "\n".join(map(_wrap_title, _describe_result(motion).splitlines())), fontsize="medium"
    )


def _draw_scores(motion: Motion, axes: "Axes") -> None:
    gain = f": {motion.gain:.2f} times that at rest" if motion.gain else ""
    axes.set_title(f"Score{gain}" + (", on the edge" if motion.edge else ""), fontsize="medium")
    x_label, y_label = (f"{name} ({motion.model.unit})" for name in motion.model.axis_names[:2])
    if motion.score_map is None:
        axes.plot(motion.coarse.scores, ".")
        axes.set(xlabel="matrix", ylabel="variance")
        return
    x, y, scores = motion.score_map
    if 1 in scores.shape:
        axes.plot(x if len(y) == 1 else y, scores.ravel(), ".-")
        axes.set(xlabel=x_label if len(y) == 1 else y_label, ylabel="variance")
        return
    label = "contrast at the coarsest level" if motion.grid is None else "variance"
    axes.figure.colorbar(axes.pcolormesh(x, y, scores, rasterized=True), label=label)
    if motion.estimate:
        axes.plot(*motion.estimate[:2], "o", markersize=13, markerfacecolor="none", markeredgecolor="red")
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.locator_params(nbins=5)
    axes.invert_yaxis()


def save_history_plot(histories: dict[str, list[HistoryPoint]], model: Model, path: Path) -> None:
    """Draws one panel for each axis of `model`. `histories` maps a label to the windows of one clock."""
    figure = _create_figure(7, 0.9 + 1.5 * len(model.axis_names))
    panels = figure.subplots(len(model.axis_names), sharex=True)
    for index, (label, points) in enumerate(histories.items()):
        _draw_history(
            panels, points, f"C{index}", label if 1 < len(histories) <= _MAX_PLOTTED_STREAMS else None
        )
    for axes, name in zip(panels, model.axis_names, strict=True):
        axes.set_ylabel(f"{name} ({model.unit})")
        axes.grid(alpha=0.3)
    panels[-1].set_xlabel("time since the first event (s)")
    figure.align_ylabels()
    entries = dict(zip(*reversed(panels[0].get_legend_handles_labels()), strict=True))
    figure.legend(entries.values(), entries.keys(), loc="outside upper center", ncols=3, frameon=False)
    _save_figure(figure, path)


def _draw_history(
    panels: Iterable["Axes"], points: list[HistoryPoint], color: str, label: str | None
) -> None:
    times = np.array([point.start_s - points[0].start_s + point.span_s / 2 for point in points])
    uncertainties = np.array([point.uncertainty for point in points], np.float64)
    is_withheld = np.isnan(uncertainties)
    label = label or "estimate and its 95% bound"
    for axis, axes in enumerate(panels):
        values = np.array([point.estimate[axis] if point.estimate else np.nan for point in points])
        if len(points) <= _MAX_MARKED_WINDOWS:
            axes.errorbar(
                times, values, uncertainties, fmt="o-", color=color, markersize=3, linewidth=1, label=label
            )
        else:
            axes.plot(times, values, ".-", color=color, markersize=1, linewidth=0.8, label=label)
            axes.fill_between(
                times, values - uncertainties, values + uncertainties, color=color, alpha=0.3, lw=0
            )
        if is_withheld.any():
            heights = np.full(is_withheld.sum(), 0.04)
            transform = axes.get_xaxis_transform()
            axes.plot(times[is_withheld], heights, "|", color="0.4", transform=transform, label="no estimate")
