"""GANs (Figures 5 and 6). The term is taken on the discriminator's output, for the generator."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.utils import save_image

from benchmarks.data import images
from benchmarks.models import gan
from benchmarks.models.resnet import cifar_resnet
from benchmarks.paper.arms import Schedule
from benchmarks.paper.workload import PICTURED_SEEDS, Reports, Workload, operations, placed
from retroopt import DEFAULT_ARMS, Wrap
from retroopt._studies.data import Split, Splits
from retroopt._studies.models import lenet
from retroopt._studies.training import Recipe, batches, fit, predict, report_steps

CLASSES, BATCH_SIZE, SCORED_SAMPLES = 10, 64, 5000


class Pictures(NamedTuple):
    real: Split
    judge: nn.Module
    """A classifier of this data set, for the Inception score."""


def _with_judge(load: Callable[..., Splits], *arguments: Path) -> Pictures:
    data = load(*arguments)
    torch.manual_seed(0)
    grey = data.train.inputs.shape[1] == 1
    judge = lenet(batch_norm=True) if grey else cifar_resnet(20)
    steps = 3 * len(data.train.labels) // 100
    recipe = Recipe(lambda: judge, steps, "adam", 3e-3, drops=(0.8,), batch_size=100, reports=1)
    list(fit(judge, data, recipe, 0, DEFAULT_ARMS["plain"]))
    return Pictures(data.train, judge)


def inception_score(logits: Tensor) -> float:
    """``exp`` of the mean divergence of each picture's class probabilities from their mean."""
    probabilities = logits.double().softmax(1)
    entropy = torch.special.entr
    return float(
        (entropy(probabilities.mean(0)).sum() - entropy(probabilities).sum(1).mean()).exp()
    )


def _train(
    kind: str,
    width: int,
    data: Pictures,
    steps: int,
    seed: int,
    wrap: Wrap,
    device: str,
    label_smoothing: float = 0.0,
    picture: Path | None = None,
) -> Reports:
    classes, (samples, channels, side, _) = CLASSES * (kind == "acgan"), data.real.inputs.shape
    generator = placed(gan.generator(gan.NOISE + classes, channels, width), device)
    critic = placed(gan.discriminator(channels, 1 + classes, width), device)
    adam = partial(torch.optim.Adam, lr=2e-4, betas=(0.5, 0.999))
    opt, critic_opt = (
        wrap(adam(generator.parameters()), generator, past_mode="train"),
        adam(critic.parameters()),
    )
    realism = F.mse_loss if kind == "lsgan" else F.binary_cross_entropy_with_logits
    activation, margin = "identity" if kind == "lsgan" else "sigmoid", (32 - side) // 2

    def noise(count: int) -> Split:
        labels = torch.arange(count) % CLASSES
        hints = F.one_hot(labels, CLASSES)[:, :classes]
        return Split(torch.cat([torch.randn(count, gan.NOISE), hints], 1), labels)

    def loss(verdict: Tensor, real: float, labels: Tensor) -> Tensor:
        total = realism(verdict[:, 0], torch.full_like(verdict[:, 0], real))
        return total + F.cross_entropy(verdict[:, 1:], labels) if classes else total

    fixed = noise(min(SCORED_SAMPLES, 10 * samples))
    for step, index in enumerate(islice(batches(samples, BATCH_SIZE, seed), steps), 1):
        (x, y), (z, wanted) = (
            data.real.batch(index, device),
            noise(len(index)).batch(slice(None), device),
        )
        fake, real = generator(z), 2 * F.pad(x, (margin,) * 4) - 1
        critic_opt.zero_grad()
        (
            loss(critic(real), 1 - label_smoothing, y) + loss(critic(fake.detach()), 0, wanted)
        ).backward()
        critic_opt.step()

        verdict = critic(fake)
        ones = torch.ones_like(verdict[:, 0])
        terms = opt.loss(verdict[:, 0], ones, lambda g: critic(g(z))[:, 0], activation=activation)
        if classes:
            terms += opt.loss(verdict[:, 1:], wanted, lambda g: critic(g(z))[:, 1:])
        opt.zero_grad()
        (loss(verdict, 1, wanted) + terms).backward()
        opt.step()
        if step in report_steps(steps, 5):
            drawn = (F.pad(predict(generator, fixed), (-margin,) * 4) + 1) / 2
            yield {
                "inception_score": inception_score(predict(data.judge, Split(drawn, fixed.labels)))
            }
    if picture and seed in PICTURED_SEEDS:
        save_image(drawn[:60], picture, nrow=CLASSES)


def _operations(channels: int, width: int, samples: int) -> float:
    """The discriminator makes three passes for each of the generator's."""
    critic = operations(partial(gan.discriminator, channels, 1, width), (channels, 32, 32), samples)
    generator = partial(gan.generator, gan.NOISE, channels, width)
    return 3 * critic + operations(generator, (gan.NOISE,), samples)


WORKLOADS = {
    f"{name}-{kind}{suffix}": Workload(
        partial(_with_judge, load),
        partial(_with_judge, partial(images.generated, shape)),
        lambda data: Schedule(
            100 * (epoch := max(6, len(data.real.labels) // BATCH_SIZE)), epoch // 6, kappa=4
        ),
        partial(_train, kind, width),
        classes=1,
        metric="inception_score",
        goal="max",
        pictures=True,
        operations=partial(_operations, shape[0], width, 100 * samples),
    )
    for name, load, shape, samples, suffix, width in (
        ("fashion-mnist", images.fashion_mnist, (1, 28, 28), 55_000, "", 64),
        ("fashion-mnist", images.fashion_mnist, (1, 28, 28), 55_000, "-narrow", 16),
        ("cifar-10", partial(images.cifar, 10), (3, 32, 32), 45_834, "", 64),
    )
    for kind in ("dcgan", "lsgan", "acgan")
}
