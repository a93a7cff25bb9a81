"""What the command line runs."""

from argparse import Namespace
from pathlib import Path

from retroopt._compare.comparison import Comparison
from retroopt._studies import catalogue, data, models
from retroopt._studies.angles import ANGLES
from retroopt._studies.training import Recipe


def run(options: Namespace) -> None:
    if options.data == "digits":
        steps = options.steps or (300 if options.study else 150)
        splits, recipe = data.digits(), Recipe(models.mlp, steps)
    else:
        splits = data.fashion_mnist(options.data_dir or data.DEBIAN_FASHION_MNIST)
        recipe = Recipe(models.lenet, options.steps or 70_000)
    if options.study:
        study = catalogue.ABLATIONS[options.study](recipe)
    else:
        study = catalogue.overview(len(splits.train.labels))

    title = f"{study.title}: {options.data}, {recipe.steps:,} steps, {options.seeds} seeds"
    print(title, flush=True)
    stem = options.out / f"{options.study or 'overview'}-{options.data}"
    result = study.run(
        splits,
        recipe,
        seeds=options.seeds,
        n_jobs=options.jobs,
        directory=f"{stem}-{recipe.steps}",
        resume=options.resume,
    )
    print(f"\n{result}")
    _save(result, title, stem)


def _save(result: Comparison, title: str, stem: Path) -> None:
    reported = {name for run in result.runs for name in run.metrics}
    result.to_json(stem.with_suffix(".json"))
    result.to_csv(stem.with_suffix(".csv"))
    result.to_html(
        stem.with_suffix(".html"), title=title, curves=[a for a in ANGLES if a in reported]
    )
    print(f"\nReport: {stem.with_suffix('.html').absolute()} (with .csv and .json beside it)")
