"""``python -m benchmarks.contest``: list the contest's tasks, or run some. Runs resume."""

import argparse
from dataclasses import replace

from benchmarks import options as shared
from benchmarks.contest.arms import ENTRANTS, entrants
from benchmarks.contest.running import Contest
from benchmarks.contest.tasks import TASKS


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.contest", description=__doc__)
    parser.add_argument(
        "--arms",
        nargs="+",
        choices=ENTRANTS,
        default=ENTRANTS,
        help="default: all. Without plain, they join the saved result and take its seeds",
    )
    options = shared.parse_with_names(parser, arguments, TASKS, shared.RESULTS / "contest")
    for name in options.names:
        task, file = TASKS[name], shared.results_folder(options) / "contest" / f"{name}.json"
        file.parent.mkdir(exist_ok=True)
        if not (arms := [arm for arm in entrants(task) if arm in options.arms]):
            parser.error(f"none of these arms takes part in {name}")
        with shared.loading(name):
            problem = task.problem(None if options.quick else options.data_dir)
        if options.quick:
            task = replace(task, epochs=1, tuning_seeds=1)
        settings = shared.compare_options(options, task.seeds, f"contest-{name}")
        seeds, contest = settings.pop("seeds"), Contest(task, problem, options.device, settings)
        if "plain" not in arms and file.exists():
            result = contest.extend(file, arms)
        else:
            result = contest.run(dict.fromkeys(["plain", *arms]), seeds)
        result.to_json(file)
        print(f"\n{name}\n{result}", flush=True)


if __name__ == "__main__":
    main()
