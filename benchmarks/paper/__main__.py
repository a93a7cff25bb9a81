"""``python -m benchmarks.paper``: list the paper's workloads, or run some. Runs resume."""

import argparse
import sys

from benchmarks import options as shared
from benchmarks.paper.catalogue import WORKLOADS


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.paper", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="with none, list them")
    parser.add_argument("--steps", type=int, help="in place of the paper's schedule")
    shared.add_run_options(parser)
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"no workload is called {unknown[0]}; give no name to list them")
    if not options.names:
        for name in WORKLOADS:
            print(name + " (has results)" * (shared.RESULTS / f"{name}.json").exists())

    for name in options.names:
        workload, out = WORKLOADS[name], shared.results_folder(options)
        try:
            data = workload.generate() if options.quick else workload.load(options.data_dir)
        except (OSError, ValueError, RuntimeError) as error:
            sys.exit(f"{name}: {error}")
        steps = options.steps or (2 if options.quick else None)
        settings = shared.compare_options(options, workload.seeds)
        result = workload.run(data, steps, options.device, out / name, **settings)
        result.to_json(out / f"{name}.json")
        print(f"\n{name}\n{result}", flush=True)


if __name__ == "__main__":
    main()
