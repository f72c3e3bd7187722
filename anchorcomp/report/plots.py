"""The report's charts."""

import io
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure as MatplotlibFigure
from matplotlib.font_manager import FontProperties, findfont, get_font

from anchorcomp.config.settings import ModelId, Settings
from anchorcomp.evaluation.metrics import horizon
from anchorcomp.evaluation.protocols import EvaluationProtocol
from anchorcomp.report.figures import Figure
from anchorcomp.report.labels import format_label, replace_undrawable_labels
from anchorcomp.report.provenance import History

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a category's name may hold dollar signs
    "font.size": 9,
    "figure.constrained_layout.hspace": 0.08,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}
_PANELS_PER_ROW = 4
_MAX_PANELS = 24
_TITLE_WIDTH = 32  # characters
_MAX_LEGEND_ENTRIES = 12
_MAX_DOTS = 2000  # in one panel


def build_sweep_figure(settings: Settings, sweeps: dict[ModelId, pd.DataFrame], caption: str) -> Figure:
    """Return a chart with a panel for each model, in which heights increase downwards."""
    models = list(sweeps)[:_MAX_PANELS]
    labels, label_note = _list_drawable_labels(settings, models)
    files = _plot_sweeps({label: sweeps[model] for label, model in zip(labels, models, strict=True)})
    count_note = f" These are the first {len(models)} of {len(sweeps)} models." * (len(models) < len(sweeps))
    return Figure.from_chart("sweep", "Every image of the sweep", caption + label_note + count_note, files)


def _list_drawable_labels(settings: Settings, models: list[ModelId]) -> tuple[list[str], str]:
    """Return each model's label, or a number where the font lacks its glyphs, and a key for the caption."""
    glyphs = get_font(findfont(FontProperties())).get_charmap()
    labels = (format_label(settings, model) for model in models)
    return replace_undrawable_labels(labels, "Model", lambda label: glyphs.keys() >= set(map(ord, label)))


def _plot_sweeps(sweeps: dict[str, pd.DataFrame]) -> dict[str, bytes]:
    columns, rows = min(len(sweeps), _PANELS_PER_ROW), -(-len(sweeps) // _PANELS_PER_ROW)
    with _create_figure(2.7 * columns, 2.9 * rows) as (figure, encode_files):
        for index, (label, sweep) in enumerate(sweeps.items(), 1):
            axes = figure.add_subplot(rows, columns, index)
            detected = sweep[horizon.get_detection_mask(sweep)]
            dots, means = detected[:_MAX_DOTS], sweep.groupby("target_y")["horizon_y"].mean()
            jitter = 0.03 * (dots["series"] * 0.618 % 1 - 0.5)
            axes.plot([0, 1], [0, 1], "--", color="0.6", linewidth=0.8)
            axes.scatter(dots["target_y"] + jitter, dots["horizon_y"], s=7, alpha=0.35, linewidths=0)
            misses = sweep.drop(detected.index)[:_MAX_DOTS]
            axes.scatter(misses["target_y"], misses["horizon_y"], s=14, marker="x", color="C3")
            axes.plot(means.index, means, "o-", color="C1", markersize=3, linewidth=1.2)
            ticks = np.linspace(0, 1, 6)
            axes.set(xlim=(0, 1), ylim=(1, 0), xticks=ticks, yticks=ticks, aspect=1)
            axes.set(xlabel="Requested horizon", ylabel="Measured horizon")
            title = textwrap.fill(label, _TITLE_WIDTH)
            axes.set_title(f"{title}\nno horizon in {len(sweep) - len(detected)} of {len(sweep)}", fontsize=9)
        return encode_files()


def build_validation_figure(protocol: EvaluationProtocol, histories: dict[ModelId, History]) -> Figure:
    caption = f"The error is the {protocol.validation_description}. A ring marks the exported step."
    title = "Validation during training"
    labels, label_note = _list_drawable_labels(protocol.settings, list(histories))
    by_label, caption = dict(zip(labels, histories.values(), strict=True)), caption + label_note
    if protocol.settings.generate.validation == "paper":
        files = _plot_validation(by_label, "deviation", "Deviation")
        return Figure.from_chart("figure2", f"{title} (the paper's Figure 2)", caption, files)
    return Figure.from_chart("validation", title, caption, _plot_validation(by_label, "error", "Mean error"))


def _plot_validation(histories: dict[str, History], metric: str, label: str) -> dict[str, bytes]:
    """Plot the column `metric` of each history's validation, and the detection rate where it applies."""
    with _create_figure(9, 3) as (figure, encode_files):
        has_horizons = any(history.validation["detection"].notna().any() for history in histories.values())
        columns = [metric, *["detection"] * has_horizons]
        panels = dict(
            zip(columns, figure.subplots(1, len(columns), sharex=True, squeeze=False)[0], strict=True)
        )
        for column, axes in panels.items():
            lines = []
            for history in histories.values():
                curve = history.validation[column]
                lines += axes.plot(curve.index, curve, ".-", linewidth=1.2)
                exported = curve[curve.index == history.exported_step]
                axes.plot(
                    exported.index, exported, "o", color=lines[-1].get_color(), fillstyle="none", markersize=9
                )
        panels[metric].set(xlabel="Step", ylabel=label, ylim=(0, None))
        if has_horizons:
            panels["detection"].set(xlabel="Step", ylabel="Detection rate", ylim=(-0.05, 1.05))
        if len(lines) <= _MAX_LEGEND_ENTRIES:  # a longer legend would not fit, and colours repeat
            figure.legend(lines, list(histories), loc="outside right upper", frameon=False)
        return encode_files()


@contextmanager
def _create_figure(
    width: float, height: float
) -> Iterator[tuple[MatplotlibFigure, Callable[[], dict[str, bytes]]]]:
    """Yield a figure and a function that returns its files by suffix."""

    def encode_file(suffix: str) -> bytes:
        content = io.BytesIO()
        figure.savefig(content, format=suffix, dpi=200, metadata={"CreationDate": None})
        return content.getvalue()

    with matplotlib.rc_context(_STYLE):
        figure = MatplotlibFigure((width, height), layout="constrained")
        yield figure, lambda: {suffix: encode_file(suffix) for suffix in ("png", "pdf")}
