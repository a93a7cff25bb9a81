"""``python -m benchmarks.publish``: rebuild every table and figure in the docs."""

from pathlib import Path

from benchmarks.options import DOCS
from benchmarks.publish import audit, contest, paper, smoothness, speed, trainer
from benchmarks.publish.markdown import filled

_TABLES = {
    "averaging.md": speed.averages,
    "contest.md": contest.tables,
    "performance.md": speed.tables,
    "results.md": paper.tables,
    "smoothness.md": smoothness.tables,
    "trainers.md": trainer.tables,
    "wrong-labels.md": audit.tables,
}


def pages() -> dict[Path, str]:
    """What each page with measured figures should hold."""
    return {
        DOCS / name: filled((DOCS / name).read_text(encoding="utf-8"), tables())
        for name, tables in _TABLES.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    for name, figure in (paper.figures() | smoothness.figures()).items():
        figure.savefig(DOCS / "figures" / f"{name}.png", dpi=110)
