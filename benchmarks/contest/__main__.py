"""``python -m benchmarks.contest``: list the contest's tasks, or run some. Runs resume."""

import argparse
from dataclasses import replace

from benchmarks import options as shared
from benchmarks.contest import running
from benchmarks.contest.arms import ENTRANTS
from benchmarks.contest.tasks import TASKS


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.contest", description=__doc__)
    parser.add_argument(
        "--arms", nargs="+", choices=ENTRANTS, default=ENTRANTS, help="beside plain (default: all)"
    )
    options = shared.parse_with_names(parser, arguments, TASKS, shared.RESULTS / "contest")
    for name in options.names:
        task, out = TASKS[name], shared.results_folder(options) / "contest"
        out.mkdir(exist_ok=True)
        with shared.loading(name):
            problem = task.problem(None if options.quick else options.data_dir)
        if options.quick:
            task = replace(task, epochs=1, tuning_seeds=1)
        settings = shared.compare_options(options, task.seeds, f"contest-{name}")
        result = running.run(task, problem, options.arms, options.device, **settings)
        result.to_json(out / f"{name}.json")
        print(f"\n{name}\n{result}", flush=True)


if __name__ == "__main__":
    main()
