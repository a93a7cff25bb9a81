"""The sections of a report, and the self-contained HTML page that holds them."""

import base64
import io
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import matplotlib as mpl
from matplotlib.figure import Figure

from retroopt._compare import figures, tables, wording
from retroopt._compare.labels import label
from retroopt._compare.rows import Row
from retroopt._compare.run import Run
from retroopt._compare.tables import element

_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #222; max-width: 84em; margin: 2em auto;
  padding: 0 1em }
section { overflow-x: auto }
strong { display: block; font-size: 1.25em; font-weight: 500; color: #000; margin-bottom: 1em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1em }
th, td { text-align: left; padding: .25em .6em; border-bottom: 1px solid #ddd; white-space: nowrap }
td:last-child { white-space: normal }
.better td:last-child { color: #1458a6; font-weight: bold }
.worse td:last-child { color: #b2182b; font-weight: bold }
p { color: #555; margin: .2em 0 }
figure { display: inline-block; vertical-align: top; margin: 0; max-width: 100% }
img { max-width: 100% }
"""


def page(title: str, sections: Iterable[str], environment: Mapping[str, str]) -> str:
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            f"{element('title', title)}\n<style>{_STYLE}</style>\n{element('h1', title)}",
            *(f"<section>\n{section}\n</section>" for section in sections if section),
            f"{element('p', label(environment))}\n</html>\n",
        ]
    )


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
        + tables.as_html(tables.result_columns(rows, costs=False))
        for metric, rows in other_rows.items()
    )


def settings(rows: Sequence[Row]) -> str:
    return element("h2", "Settings") + tables.as_html(tables.settings_columns(rows))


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
