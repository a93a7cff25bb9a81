"""``python -m benchmarks.contest``: list the contest's tasks, or run some. Runs resume."""

import argparse
import json
from dataclasses import replace

from benchmarks import options as shared
from benchmarks.contest import running
from benchmarks.contest.tasks import TASKS


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.contest", description=__doc__)
    parser.add_argument("--time", action="store_true", help="only time each arm's step")
    options = shared.parse_with_names(parser, arguments, TASKS, shared.RESULTS / "contest")
    for name in options.names:
        task, out = TASKS[name], shared.results_folder(options) / "contest"
        out.mkdir(exist_ok=True)
        with shared.loading(name):
            problem = task.problem(None if options.quick else options.data_dir)
        if options.time:
            costs = running.step_costs(task, problem, options.device, 0 if options.quick else 6)
            (out / f"{name}-costs.json").write_text(json.dumps(costs) + "\n")
            print(name, costs)
            continue
        if options.quick:
            task = replace(task, epochs=1, tuning_seeds=1)
        settings = shared.compare_options(options, task.seeds, f"contest-{name}")
        result = running.run(task, problem, options.device, **settings)
        result.to_json(out / f"{name}.json")
        print(f"\n{name}\n{result}", flush=True)


if __name__ == "__main__":
    main()
