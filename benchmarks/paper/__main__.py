"""``python -m benchmarks.paper``: list the paper's workloads, or run some. Runs resume."""

import argparse
import warnings

from benchmarks import options as shared
from benchmarks.paper.catalogue import WORKLOADS
from retroopt import ShortPeriodWarning


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.paper", description=__doc__)
    parser.add_argument("--steps", type=int, help="in place of the paper's schedule")
    parser.add_argument("--arms", nargs="+", default=(), help="the arms to run beside plain")
    parser.add_argument("--first-seed", type=int, help="in place of the workload's")
    parser.add_argument("--pictures", action="store_true", help="draw samples or features too")
    options = shared.parse_with_names(parser, arguments, WORKLOADS, shared.RESULTS)
    for name in options.names:
        workload, out = WORKLOADS[name], shared.results_folder(options)
        with shared.loading(name):
            data = workload.generate() if options.quick else workload.load(options.data_dir)
        steps = options.steps or (2 if options.quick else None)
        saved_as = f"{workload.shares or name}-{steps or 'full'}"
        settings = shared.compare_options(options, workload.seeds, saved_as)
        first = workload.first_seed if options.first_seed is None else options.first_seed
        settings["seeds"] = range(first, first + settings["seeds"])
        pictures = out / name if options.pictures else None
        result = workload.run(data, steps, options.device, pictures, options.arms, **settings)
        result.to_json(out / f"{name}.json")
        print(f"\n{name}\n{result}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ShortPeriodWarning)  # Short periods are under test here.
    main()
