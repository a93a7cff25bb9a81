"""``python -m benchmarks.paper``: list the paper's workloads, or run some. Runs resume."""

import argparse

from benchmarks import options as shared
from benchmarks.paper.catalogue import WORKLOADS


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.paper", description=__doc__)
    parser.add_argument("--steps", type=int, help="in place of the paper's schedule")
    parser.add_argument("--arms", nargs="+", default=(), help="run only these, beside plain")
    options = shared.parse_with_names(parser, arguments, WORKLOADS, shared.RESULTS)
    for name in options.names:
        workload, out = WORKLOADS[name], shared.results_folder(options)
        with shared.loading(name):
            data = workload.generate() if options.quick else workload.load(options.data_dir)
        steps = options.steps or (2 if options.quick else None)
        settings = shared.compare_options(options, workload.seeds, f"{name}-{steps or 'full'}")
        result = workload.run(data, steps, options.device, out / name, options.arms, **settings)
        result.to_json(out / f"{name}.json")
        print(f"\n{name}\n{result}", flush=True)


if __name__ == "__main__":
    main()
