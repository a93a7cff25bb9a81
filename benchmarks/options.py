"""The options and places that the benchmarks' commands share."""

import argparse
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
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


def parse_with_names(
    parser: argparse.ArgumentParser,
    arguments: list[str] | None,
    known: Collection[str],
    results: Path,
) -> argparse.Namespace:
    """Parse the run options and some of the ``known`` names. Given none, list them."""
    parser.add_argument("names", nargs="*", metavar="NAME", help="with none, list them")
    add_run_options(parser)
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"nothing is called {unknown[0]}; give no name to list them")
    if not options.names:
        for name in known:
            print(name + " (has results)" * (results / f"{name}.json").exists())
    return options


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Missing or damaged data ends the command with its message, not a traceback."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"{name}: {error}")


def results_folder(options: argparse.Namespace) -> Path:
    """A quick run must never overwrite a published result."""
    folder: Path = options.out or (Path("retroopt-results/quick") if options.quick else RESULTS)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def compare_options(options: argparse.Namespace, seeds: int, name: str) -> dict[str, Any]:
    """Runs resume from a folder called ``name``. After a change to code or data, delete it."""
    return {
        "seeds": options.seeds or (1 if options.quick else seeds),
        "n_jobs": 1 if options.quick else options.jobs,
        "directory": None if options.quick else Path("retroopt-results", options.device, name),
        "resume": not options.quick,
    }
