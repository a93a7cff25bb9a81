"""The contest's tasks, by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from benchmarks.contest import problems, texts
from benchmarks.contest.problems import Problem
from benchmarks.data import few_shot, images, labelled_texts, speech, text
from retroopt._studies.data import digits


@dataclass(frozen=True)
class Task:
    """A problem, and how long and with what optimizer to train on it.

    Attributes:
        load: Reads the data from a folder, and ``generate`` makes up a little of it.
        pose: Turns either into a problem.
        lr: The search for a learning rate runs from a third of this to nine times this.
        noisy: Many training labels are wrong.
        set_aside: It has no part in choosing the class memory's recipe.
    """

    load: Callable[[Path], Any]
    generate: Callable[[], Any]
    pose: Callable[[Any], Problem]
    epochs: int
    batch_size: int = 64
    optimizer: Literal["sgd", "adamw"] = "adamw"
    lr: float = 0.003
    activation: Literal["softmax", "identity"] = "softmax"
    noisy: bool = False
    mixup: bool = False
    seeds: int = 10
    tuning_seeds: int = 1
    set_aside: bool = False

    def problem(self, folder: Path | None) -> Problem:
        """With no folder, on generated data."""
        return self.pose(self.generate() if folder is None else self.load(folder))


_generated_pictures = partial(images.generated, (1, 28, 28))
_clouds = problems.overlapping_clouds
_digits = partial(Task, lambda _: digits(), digits, seeds=20, tuning_seeds=3)
_fashion = partial(Task, images.fashion_mnist, _generated_pictures, epochs=20, seeds=5)


def _cifar(classes: int, *, mixup: bool = False) -> Task:
    load, generate = partial(images.cifar, classes), partial(images.generated, (3, 32, 32))
    pose = partial(problems.cifar, mixup=mixup)
    return Task(load, generate, pose, 60, optimizer="sgd", lr=0.03, mixup=mixup, seeds=5)


_SEARCHED = {
    "digits": _digits(problems.table, 30),
    "digits-long-tailed": _digits(problems.long_tailed_digits, 60),
    "spoken-digits": Task(
        speech.spoken_digits, _generated_pictures, problems.speech, 20, tuning_seeds=3
    ),
    "characters": Task(
        few_shot.omniglot, few_shot.generated, problems.characters, 25, seeds=5, tuning_seeds=2
    ),
    "cifar-10": _cifar(10),
    "meld": Task(text.meld, text.generated_dialogues, texts.utterances, 10, 128, tuning_seeds=3),
    "clouds": Task(lambda _: _clouds(), _clouds, problems.table, 40, tuning_seeds=2),
    "noisy-news": Task(
        labelled_texts.noisy_ag_news,
        texts.generated_news,
        texts.news,
        5,
        noisy=True,
        tuning_seeds=2,
    ),
    "fashion-wrong-labels": _fashion(problems.wrong_labels, optimizer="sgd", lr=0.03, noisy=True),
    "emobank": Task(
        text.emobank, text.generated_ratings, texts.ratings, 10, lr=0.001, activation="identity"
    ),
}
_SET_ASIDE = {
    "fashion-long-tailed": _fashion(problems.long_tailed_fashion),
    "banking77": Task(
        texts.pretrained_and_queries,
        texts.generated_queries,
        texts.intents,
        epochs=5,
        batch_size=32,
        lr=3e-4,
        seeds=5,
    ),
    "cifar-100": _cifar(100),
    "cifar-10-mixup": _cifar(10, mixup=True),
}
TASKS = _SEARCHED | {name: replace(task, set_aside=True) for name, task in _SET_ASIDE.items()}
