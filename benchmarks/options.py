"""The options and places that the benchmarks' commands share."""

import argparse
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-dir", type=Path, default=Path("data"), help="default: %(default)s")
    parser.add_argument("--seeds", type=int, help="in place of the usual number")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time (default: 2)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="a few steps, on generated data")
    parser.add_argument("--out", type=Path, help="default: benchmarks/results, unless --quick")


def results_folder(options: argparse.Namespace) -> Path:
    """A quick run must never overwrite a published result."""
    folder: Path = options.out or (Path("retroopt-results/quick") if options.quick else RESULTS)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def compare_options(options: argparse.Namespace, seeds: int) -> dict[str, Any]:
    return {
        "seeds": options.seeds or (1 if options.quick else seeds),
        "n_jobs": 1 if options.quick else options.jobs,
        "directory": None if options.quick else "retroopt-results",
    }
