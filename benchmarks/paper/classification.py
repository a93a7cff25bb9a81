"""Images, speech and the ablations: the workloads that the package's own training loop serves."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import nn

from benchmarks.data import images, speech
from benchmarks.models import backbones
from benchmarks.models.resnet import cifar_resnet
from benchmarks.paper.workload import (
    Reports,
    Schedule,
    Workload,
    at_best_validation,
    placed,
    report_count,
)
from retroopt import DEFAULT_ARMS
from retroopt._compare.arms import Wrap
from retroopt._studies import catalogue
from retroopt._studies.data import Split, Splits, digits
from retroopt._studies.models import lenet, mlp
from retroopt._studies.training import Recipe, fit, predict, train


def _train(
    recipe: Recipe,
    data: Splits,
    steps: int,
    seed: int,
    wrap: Wrap,
    picture: Path | None = None,
    **changes: Any,
) -> Reports:
    recipe = recipe.changed(steps=steps, reports=report_count(steps), **changes)
    model = placed(recipe.model(), recipe.device)
    yield from at_best_validation(fit(model, data, recipe, seed, wrap), "error", "min")
    if picture and seed == 0 and isinstance(model, nn.Sequential):
        _draw_features(model[:-1], data.test.take(slice(2000)), picture)


def _draw_features(body: nn.Module, shown: Split, picture: Path) -> None:
    """The paper's Figure 1."""
    features = predict(body, shown).nan_to_num().numpy()
    points = TSNE(perplexity=min(30, len(features) - 1), random_state=0).fit_transform(features)
    figure = Figure((3.5, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.scatter(points[:, 0], points[:, 1], c=shown.labels, s=3, cmap="tab10")
    axes.set_axis_off()
    figure.savefig(picture)


def _workload(
    load: Callable[[Path], Splits],
    shape: tuple[tuple[int, int, int], int],
    recipe: Recipe,
    schedule: Callable[[int], Schedule],
    **more: Any,
) -> Workload:
    """``shape`` is (an input's, the classes), and ``schedule`` takes the steps in an epoch."""
    return Workload(
        load,
        partial(images.generated, *shape),
        lambda data: schedule(max(1, len(data.train.labels) // recipe.batch_size)),
        partial(_train, recipe),
        classes=shape[1],
        **more,
    )


def _fashion(model: Callable[[], nn.Module], **more: Any) -> Workload:
    return _workload(
        images.fashion_mnist,
        ((1, 28, 28), 10),
        Recipe(model, 0),
        lambda _: Schedule(70_000),
        **more,
    )


def _svhn(model: Callable[[], nn.Module]) -> Workload:
    recipe = Recipe(model, 0, lr=0.001, momentum=0.9, batch_size=100)
    return _workload(images.svhn, ((3, 32, 32), 10), recipe, lambda _: Schedule(200_000), seeds=3)


def _he_recipe(model: Callable[[], nn.Module]) -> Recipe:
    recipe = Recipe(model, 0, momentum=0.9, weight_decay=1e-4, drops=(0.5, 0.75), batch_size=128)
    return replace(recipe, augment=images.shift_and_flip)


def _cifar(depth: int) -> Workload:
    recipe, load = _he_recipe(partial(cifar_resnet, depth)), partial(images.cifar, 10)
    return _workload(load, ((3, 32, 32), 10), recipe, lambda e: Schedule(200 * e, e, 0.75), seeds=3)


def _tiny_imagenet(depth: int) -> Workload:
    # The paper takes its recipe from a course report and does not restate it. This is CIFAR's.
    recipe = _he_recipe(partial(backbones.resnet, depth, 3, 200))
    shape = ((3, 64, 64), 200)
    return _workload(images.tiny_imagenet, shape, recipe, lambda e: Schedule(90 * e, e), seeds=3)


def _speech(load: Callable[[Path], Splits], words: int, bands: int, network: str) -> Workload:
    def model() -> nn.Module:
        if network == "vgg-11":
            return backbones.vgg11(1, words)
        return lenet(words, features=16 * ((bands // 2 - 4) // 2) * ((speech.FRAMES // 2 - 4) // 2))

    def schedule(epoch: int) -> Schedule:
        return Schedule(30 * epoch, max(1, epoch // 2), 8 / 30)

    recipe = Recipe(model, 0, "adam", lr=3e-3, drops=(1 / 3, 2 / 3), batch_size=100)
    return _workload(load, ((1, bands, speech.FRAMES), words), recipe, schedule)


def _ablation(name: str) -> Workload:
    def study(steps: int) -> catalogue.Study:
        return catalogue.ABLATIONS[name](Recipe(lenet, steps))

    workload = _fashion(lenet, arms=lambda steps: study(steps).arms, grid=study(1).grid or {})
    return replace(workload, train=partial(_train, Recipe(lenet, 0, **study(1).changes)))


def _digits_momentum() -> Workload:
    """The package's momentum study, which is small enough to run in full."""
    recipe = Recipe(mlp, 300, reports=5, angles=True)
    return replace(
        _ablation("momentum"),
        load=lambda _: digits(),
        generate=digits,
        schedule=lambda _: Schedule(recipe.steps),
        train=lambda data, steps, *run, **changes: train(
            data, recipe, *run, steps=steps, **changes
        ),
        seeds=10,
    )


WORKLOADS = {
    "fashion-mnist-lenet": _fashion(lenet, pictures=True),
    "fashion-mnist-lenet-bn": _fashion(partial(lenet, batch_norm=True)),
    "fashion-mnist-resnet-20": _fashion(partial(cifar_resnet, 20, 1), seeds=3),
    "svhn-vgg-11": _svhn(partial(backbones.vgg11, 3, 10)),
    "svhn-resnet-18": _svhn(partial(backbones.resnet, 18, 3, 10)),
    **{f"cifar-10-resnet-{depth}": _cifar(depth) for depth in (44, 56, 110)},
    **{f"tiny-imagenet-resnet-{depth}": _tiny_imagenet(depth) for depth in (18, 50)},
    **{
        f"{name}-{network}": _speech(load, words, bands, network)
        for name, load, words, bands in (
            ("spoken-digits", speech.spoken_digits, 10, 81),
            ("speech-commands", speech.speech_commands, 30, 161),
        )
        for network in ("lenet", "vgg-11")
    },
    "digits-momentum": _digits_momentum(),
    "table-6": _fashion(
        lenet,
        arms=lambda _: {"retrospective": DEFAULT_ARMS["retrospective"]},
        grid={"momentum": [0.0, 0.5, 0.7, 0.9]},
    ),
    "table-8-resnet-20": replace(
        _ablation("norm"), train=partial(_train, Recipe(partial(cifar_resnet, 20, 1), 0)), seeds=3
    ),
    **{f"ablation-{name}": _ablation(name) for name in catalogue.ABLATIONS},
}
