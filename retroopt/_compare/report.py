"""A comparison as one self-contained HTML page."""

import base64
import io
import re
import warnings
from html import escape

import matplotlib as mpl
from matplotlib.figure import Figure

from retroopt._compare import figures, tables
from retroopt._compare.comparison import Comparison

_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #222; max-width: 84em; margin: 2em auto;
  padding: 0 1em }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1em }
th, td { text-align: left; padding: .25em .6em; border-bottom: 1px solid #ddd; white-space: nowrap }
p { color: #555; margin: .2em 0 }
img { max-width: 100% }
"""


def page(comparison: Comparison, title: str, curves: list[str]) -> str:
    pictures = {
        "Learning curves": figures.learning_curves(comparison, comparison.metric),
        "Paired differences": figures.paired_differences(comparison),
    }
    if grid := comparison.rows[0].grid:
        pictures[f"Map of {' and '.join(grid)} by arm"] = figures.difference_map(comparison)
    for metric in curves:
        pictures[metric] = figures.learning_curves(comparison.on(metric, comparison.goal), metric)

    sections = [
        f'<h2>{escape(name)}</h2>\n<img alt="{escape(name)}" src="{_data_url(figure)}">'
        for name, figure in pictures.items()
    ]
    if errors := dict.fromkeys(run.error for run in comparison.runs if run.error):
        sections += ["<h2>Crashes</h2>", *(f"<pre>{escape(error)}</pre>" for error in errors)]
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n<h1>{escape(title)}</h1>",
            tables.as_html(comparison),
            *sections,
            f"<p>{escape(tables.label(comparison.environment))}</p>\n</html>\n",
        ]
    )


def _data_url(figure: Figure) -> str:
    picture = io.BytesIO()
    # The browser draws the text, so names in any script show, whatever matplotlib's font lacks.
    with mpl.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(picture, format="svg")
    svg = re.sub(rb"[\x00-\x08\x0b-\x1f]", b"", picture.getvalue())  # XML allows none of these.
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
