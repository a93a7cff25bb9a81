"""``python -m benchmarks.publish``: rebuild every table and figure in the docs."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.options import DOCS
from benchmarks.publish import (
    audit,
    contest,
    example,
    paper,
    retrieval,
    smoothness,
    speed,
    trainer,
    verdicts,
)
from benchmarks.publish.markdown import filled

_TABLES = {
    "../README.md": (audit.headlines, contest.headlines, speed.headlines, verdicts.headlines),
    "averaging.md": (speed.averages,),
    "compare.md": (example.tables,),
    "contest.md": (contest.tables,),
    "performance.md": (speed.tables, trainer.tables, audit.cost_table),
    "results.md": (paper.tables,),
    "smoothness.md": (retrieval.tables, smoothness.tables),
    "wrong-labels.md": (audit.tables,),
}
_FIGURES = (audit, contest, example, paper, retrieval, smoothness, speed)


def pages() -> dict[Path, str]:
    """What each page with measured figures should hold."""
    texts = {}
    for name, makers in _TABLES.items():
        parts = {marker: text for make in makers for marker, text in make().items()}
        texts[DOCS / name] = filled((DOCS / name).read_text(encoding="utf-8"), parts)
    return texts


def figures() -> dict[str, Figure]:
    """Each picture in ``docs/figures`` that is drawn from a result file, by name."""
    return {name: figure for module in _FIGURES for name, figure in module.figures().items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    for name, figure in figures().items():
        figure.savefig(DOCS / "figures" / f"{name}.png", dpi=150)
