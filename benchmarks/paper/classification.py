"""Images and speech: the workloads that the package's own training loop serves."""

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
from benchmarks.paper import stacked_training
from benchmarks.paper.arms import Schedule
from benchmarks.paper.workload import (
    PICTURED_SEEDS,
    Reports,
    Workload,
    at_best_validation,
    operations,
    placed,
    report_count,
)
from retroopt import Wrap
from retroopt._studies.data import Split, Splits
from retroopt._studies.models import lenet
from retroopt._studies.training import Recipe, fit, predict

FASHION = Schedule(70_000)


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
    if picture and seed in PICTURED_SEEDS and isinstance(model, nn.Sequential):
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
    samples: int,
    recipe: Recipe,
    schedule: Callable[[int], Schedule],
    **more: Any,
) -> Workload:
    """``shape`` is (an input's, the classes), and ``schedule`` takes the steps in an epoch.

    ``samples``, the size of the training set, gives the cost where the data is not at hand.
    """
    seen = schedule(samples // recipe.batch_size).steps * recipe.batch_size
    return Workload(
        load,
        partial(images.generated, *shape),
        lambda data: schedule(max(1, len(data.train.labels) // recipe.batch_size)),
        partial(_train, recipe),
        classes=shape[1],
        operations=partial(operations, recipe.model, shape[0], seen),
        stacked=partial(stacked_training.train, recipe),
        **more,
    )


def fashion_workload(recipe: Recipe, schedule: Schedule = FASHION, **more: Any) -> Workload:
    shape = ((1, 28, 28), 10)
    return _workload(images.fashion_mnist, shape, 55_000, recipe, lambda _: schedule, **more)


def _svhn(model: Callable[[], nn.Module]) -> Workload:
    recipe = Recipe(model, 0, lr=0.001, momentum=0.9, batch_size=100)
    return _workload(images.svhn, ((3, 32, 32), 10), 67_153, recipe, lambda _: Schedule(200_000))


def _he_recipe(model: Callable[[], nn.Module]) -> Recipe:
    recipe = Recipe(model, 0, momentum=0.9, weight_decay=1e-4, drops=(0.5, 0.75), batch_size=128)
    return replace(recipe, augment=images.shift_and_flip)


def _cifar(depth: int) -> Workload:
    recipe, load = _he_recipe(partial(cifar_resnet, depth)), partial(images.cifar, 10)
    return _workload(load, ((3, 32, 32), 10), 45_834, recipe, lambda e: Schedule(200 * e, e, 0.75))


def _tiny_imagenet(depth: int) -> Workload:
    # The paper takes its recipe from a course report and does not restate it. This is CIFAR's.
    recipe = _he_recipe(partial(backbones.resnet, depth, 3, 200))
    shape = ((3, 64, 64), 200)
    return _workload(images.tiny_imagenet, shape, 91_667, recipe, lambda e: Schedule(90 * e, e))


def _data_check(load: Callable[[Path], Splits], side: int, classes: int, samples: int) -> Workload:
    """A minute's training shows that images and labels were read right. It tests no claim."""
    recipe = Recipe(
        partial(backbones.strided, classes), 0, "adam", 0.01, cosine=True, batch_size=64
    )
    recipe, shape = replace(recipe, augment=images.shift_and_flip), ((3, side, side), classes)
    return _workload(load, shape, samples, recipe, lambda _: Schedule(400), seeds=1)


def _speech(
    load: Callable[[Path], Splits], words: int, bands: int, samples: int, network: str
) -> Workload:
    def model() -> nn.Module:
        if network == "vgg-11":
            return backbones.vgg11(1, words)
        return lenet(words, features=16 * ((bands // 2 - 4) // 2) * ((speech.FRAMES // 2 - 4) // 2))

    def schedule(epoch: int) -> Schedule:
        return Schedule(30 * epoch, max(1, epoch // 2), 8 / 30)

    recipe = Recipe(model, 0, "adam", lr=3e-3, drops=(1 / 3, 2 / 3), batch_size=100)
    return _workload(load, ((1, bands, speech.FRAMES), words), samples, recipe, schedule)


_RESNET_20 = Recipe(partial(cifar_resnet, 20, 1), 0)

WORKLOADS = {
    "fashion-mnist-resnet-20": fashion_workload(_RESNET_20),
    "fashion-mnist-resnet-20-l2": fashion_workload(
        _RESNET_20, FASHION._replace(norm="l2"), shares="fashion-mnist-resnet-20"
    ),
    "svhn-vgg-11": _svhn(partial(backbones.vgg11, 3, 10)),
    "svhn-resnet-18": _svhn(partial(backbones.resnet, 18, 3, 10)),
    **{f"cifar-10-resnet-{depth}": _cifar(depth) for depth in (44, 56, 110)},
    **{f"tiny-imagenet-resnet-{depth}": _tiny_imagenet(depth) for depth in (18, 50)},
    **{
        f"{name}-{network}": _speech(load, words, bands, samples, network)
        for name, load, words, bands, samples in (
            ("spoken-digits", speech.spoken_digits, 10, 81, 2000),
            ("speech-commands", speech.speech_commands, 30, 161, 51_088),
        )
        for network in ("lenet", "vgg-11")
    },
    "cifar-10-check": _data_check(partial(images.cifar, 10), 32, 10, 45_834),
    "cifar-100-check": _data_check(partial(images.cifar, 100), 32, 100, 45_834),
    "tiny-imagenet-check": _data_check(images.tiny_imagenet, 64, 200, 91_667),
}
