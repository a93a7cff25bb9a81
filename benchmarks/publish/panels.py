"""The layout that the docs' pictures share: panels side by side, with one row for each label."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS, RIVAL, MUTED = "#1f5fa8", "#d9730d", "#707070"


def side_by_side(
    titles: Sequence[str], labels: Sequence[str], *, row_height: float = 0.27
) -> tuple[Figure, list[Axes]]:
    """Row ``i`` is at height ``i``, and the first is on top."""
    figure = Figure((8.5, 1.3 + row_height * len(labels)), layout="constrained")
    panels: list[Axes] = list(figure.subplots(1, len(titles), sharey=True, squeeze=False)[0])
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, fontsize=10.5)
        axes.set_yticks(range(len(labels)), labels)
        axes.set(ylim=(len(labels) - 0.4, -0.6), axisbelow=True)
        axes.tick_params(axis="y", length=0)
        axes.grid(color="0.92")
        axes.spines[["top", "right", "left"]].set_visible(False)
    return figure, panels


def dot(axes: Axes, row: float, value: float, interval: Sequence[float], colour: str) -> None:
    """A value, on a line that spans its interval."""
    axes.plot(interval, [row, row], color=colour, linewidth=1.5)
    axes.plot(value, row, "o", color=colour, markersize=5)


def legend_above(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
