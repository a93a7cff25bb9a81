"""The contest's tasks, by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torchvision.models import resnet18

from benchmarks.contest import classifiers, problems
from benchmarks.contest.problems import Problem
from benchmarks.data import few_shot, graphs, images, labelled_texts, speech, text
from retroopt._studies.data import digits
from retroopt._terms.task import Activation


@dataclass(frozen=True)
class Task:
    """A problem, and how long and with what optimizer to train on it.

    Attributes:
        load: Reads the data from a folder, and ``generate`` makes up a little of it.
        pose: Turns either into a problem.
        lr: The search for a learning rate runs from a third of this to nine times this.
        remembers: Whether the samples recur, which a memory needs.
        reports: How often a run is validated. It is tested at its best report.
        for_classes: The task is one of those that judge the class memory.
        set_aside: Such a task has no part in choosing the recipe that it judges.
    """

    load: Callable[[Path], Any]
    generate: Callable[[], Any]
    pose: Callable[[Any], Problem]
    epochs: int
    batch_size: int = 64
    optimizer: Literal["sgd", "adam", "adamw"] = "adamw"
    lr: float = 0.003
    activation: Activation = "softmax"
    wrong_labels: float = 0.0
    remembers: bool = True
    seeds: int = 10
    tuning_seeds: int = 1
    reports: int = 1
    for_classes: bool = False
    set_aside: bool = False

    def problem(self, folder: Path | None) -> Problem:
        """With no folder, on generated data."""
        problem = self.pose(self.generate() if folder is None else self.load(folder))
        if self.wrong_labels:
            return problems.with_wrong_labels(problem, self.wrong_labels)
        return problem


_generated_pictures = partial(images.generated, (1, 28, 28))
_fashion = partial(Task, images.fashion_mnist, _generated_pictures)
_digits = Task(lambda _: digits(), digits, problems.digits, 30, tuning_seeds=2)
_tenth = _fashion(partial(problems.pictures, share=0.1), 20, optimizer="sgd", lr=0.03, seeds=5)


def _rare_class(label: int) -> Task:
    return _fashion(partial(problems.rare_class, label=label), 8, activation="sigmoid", seeds=5)


def _graph(name: str) -> Task:
    load = partial(graphs.planetoid, name)
    return Task(load, graphs.generated, problems.nodes, 100, 1000, "adam", 0.01, tuning_seeds=2)


TASKS = {
    "digits": _digits,
    "digits-20-wrong": replace(_digits, wrong_labels=0.2),
    "digits-40-wrong": replace(_digits, wrong_labels=0.4),
    "fashion": _fashion(problems.pictures, 3, 128, seeds=5),
    "fashion-tenth": _tenth,
    "fashion-tenth-20-wrong": replace(_tenth, wrong_labels=0.2),
    "fashion-shirts": _rare_class(6),
    "cora": _graph("cora"),
    "citeseer": _graph("citeseer"),
    "meld": Task(text.meld, text.generated_dialogues, problems.utterances, 10, 128),
    "omniglot": Task(
        few_shot.omniglot, few_shot.generated, problems.episodes, 1, 1, remembers=False, seeds=5
    ),
}
_SET_ASIDE = {
    "spoken-digits": Task(speech.spoken_digits, _generated_pictures, problems.speech, 20),
    "emobank": Task(
        text.emobank, text.generated_ratings, problems.ratings, 10, lr=0.001, activation="identity"
    ),
    "fashion-coats": _rare_class(4),
    "fashion-fine-tuning": Task(
        problems.pretrained_and_pictures,
        lambda: (resnet18(), _generated_pictures()),
        problems.fine_tuning,
        epochs=5,
        batch_size=32,
        lr=0.001,
        seeds=5,
    ),
    "fashion-tenth-40-wrong": replace(_tenth, wrong_labels=0.4, seeds=8),
}
TASKS |= {name: replace(task, set_aside=True) for name, task in _SET_ASIDE.items()}

_classifier = partial(Task, reports=10, for_classes=True, seeds=5)


def _cifar(classes: int, *, mixup: bool = False) -> Task:
    load, generate = partial(images.cifar, classes), partial(images.generated, (3, 32, 32))
    pose = partial(classifiers.cifar, mixup=mixup)
    return _classifier(load, generate, pose, 60, optimizer="sgd", lr=0.03, remembers=not mixup)


TASKS |= {
    "noisy-news": _classifier(
        labelled_texts.noisy_ag_news, classifiers.generated_news, classifiers.news, 5, seeds=10
    ),
    "characters": _classifier(few_shot.omniglot, few_shot.generated, classifiers.characters, 25),
    "cifar-10": _cifar(10),
    "cifar-10-mixup": _cifar(10, mixup=True),
    "cifar-100": replace(_cifar(100), set_aside=True),
    "fashion-long-tailed": _classifier(
        images.fashion_mnist, _generated_pictures, classifiers.long_tailed, 20, set_aside=True
    ),
    "banking77": _classifier(
        classifiers.pretrained_and_queries,
        classifiers.generated_queries,
        classifiers.intents,
        epochs=4,
        batch_size=32,
        lr=3e-4,
        set_aside=True,
    ),
}
