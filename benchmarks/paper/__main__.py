"""``python -m benchmarks.paper``: list the paper's workloads, or run some. Runs resume."""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import options as shared
from benchmarks.paper import stacked_runs
from benchmarks.paper.catalogue import WORKLOADS
from benchmarks.paper.stacked_runs import Order
from retroopt import Comparison, ShortPeriodWarning


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.paper", description=__doc__)
    parser.add_argument("--steps", type=int, help="in place of the paper's schedule")
    parser.add_argument("--arms", nargs="+", default=(), help="the arms to run beside plain")
    parser.add_argument("--first-seed", type=int, help="in place of the workload's")
    parser.add_argument("--pictures", action="store_true", help="draw samples or features too")
    parser.add_argument("--stack", action="store_true", help="train an arm's seeds as one model")
    options = shared.parse_with_names(parser, arguments, WORKLOADS, shared.RESULTS)
    if options.stack and options.pictures:
        parser.error("a stack draws no pictures; leave out --stack or --pictures")
    for name, result in (_stacked if options.stack else _seed_by_seed)(options):
        result.to_json(shared.results_folder(options) / f"{name}.json")
        print(f"\n{name}\n{result}", flush=True)


def _order(name: str, options: argparse.Namespace) -> Order:
    workload = WORKLOADS[name]
    with shared.loading(name):
        data = workload.generate() if options.quick else workload.load(options.data_dir)
    steps = options.steps or (2 if options.quick else None)
    count = options.seeds or (1 if options.quick else workload.seeds)
    first = workload.first_seed if options.first_seed is None else options.first_seed
    saved_as = f"{workload.shares or name}-{steps or 'full'}"
    return Order(workload, saved_as, data, steps, options.arms, range(first, first + count))


def _seed_by_seed(options: argparse.Namespace) -> Iterator[tuple[str, Comparison]]:
    for name in options.names:
        order = _order(name, options)
        settings = shared.compare_options(options, 0, order.saved_as)
        settings["seeds"] = order.seeds
        pictures = shared.results_folder(options) / name if options.pictures else None
        arguments = order.data, order.steps, options.device, pictures, order.only
        yield name, order.workload.run(*arguments, **settings)


def _stacked(options: argparse.Namespace) -> Iterator[tuple[str, Comparison]]:
    orders = {name: _order(name, options) for name in options.names}
    settings = shared.compare_options(options, 0, "stacks")
    with TemporaryDirectory() as scratch:
        folder = settings["directory"] or Path(scratch)
        yield from stacked_runs.run(orders, options.device, settings["n_jobs"], folder)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ShortPeriodWarning)  # Short periods are under test here.
    main()
