"""The sections of a comparison's HTML page."""

import base64
import io
import re
import warnings
from collections.abc import Iterable, Sequence
from html import escape

import matplotlib as mpl
from matplotlib.figure import Figure

from retroopt._compare import figures, tables, wording
from retroopt._compare.rows import Row
from retroopt._compare.run import Run
from retroopt._rendering import as_html, element


def pictures(rows: Sequence[Row], runs_of: figures.RunsOf, curves: Iterable[str]) -> str:
    drawn = {
        "Paired differences": figures.paired_differences(rows),
        "Learning curves": figures.learning_curves(rows, runs_of, rows[0].metric),
    }
    if grid := rows[0].grid:
        drawn[f"Map of {' and '.join(grid)} by arm"] = figures.difference_map(rows)
    drawn |= {metric: figures.learning_curves(rows, runs_of, metric) for metric in curves}
    return "\n".join(
        f"<figure>{element('h2', name)}"
        f'<img alt="{escape(name)}" src="{_data_url(figure)}"></figure>'
        for name, figure in drawn.items()
    )


def other_metrics(other_rows: wording.OtherRows) -> str:
    return "\n".join(
        element("h2", wording.metric_title(metric, rows[0].goal))
        + as_html(tables.result_columns(rows, costs=False))
        for metric, rows in other_rows.items()
    )


def settings(rows: Sequence[Row]) -> str:
    return element("h2", "Settings") + as_html(tables.settings_columns(rows))


def crashes(runs: Iterable[Run]) -> str:
    errors = dict.fromkeys(run.error for run in runs if run.error)
    return element("h2", "Crashes") + "".join(element("pre", e) for e in errors) if errors else ""


def _data_url(figure: Figure) -> str:
    picture = io.BytesIO()
    # The browser draws the text, so names in any script show, whatever matplotlib's font lacks.
    with mpl.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(picture, format="svg")
    svg = re.sub(rb"[\x00-\x08\x0b-\x1f]", b"", picture.getvalue())  # XML allows none of these.
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
