"""The contest's data and models, all in one form: ``model(inputs)`` predicts ``labels``."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GCN
from torchvision.models import ResNet, resnet18

from benchmarks.data import images, text
from benchmarks.paper import few_shot
from retroopt._studies.data import Split, Splits
from retroopt._studies.models import mlp
from retroopt._studies.training import predict

_EPISODES, _QUERIES = 400, 5


class Problem(NamedTuple):
    data: Splits
    model: Callable[[], nn.Module]
    augment: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None


def digits(data: Splits) -> Problem:
    return Problem(data, mlp)


def pictures(data: Splits, share: float = 1.0) -> Problem:
    """``share`` of the training images."""
    return Problem(data._replace(train=_first(data.train, share)), partial(_small_convnet, 10))


def speech(data: Splits) -> Problem:
    shrunk = (
        Split(F.adaptive_avg_pool2d(split.inputs.float(), 28), split.labels) for split in data
    )
    return pictures(Splits(*shrunk))


def rare_class(data: Splits, label: int) -> Problem:
    """One class against the rest, from one logit. Half of it is dropped, which leaves 5%."""

    def binary(split: Split) -> Split:
        rare = split.labels == label
        return Split(split.inputs, rare[:, None].float()).take(~rare | (rare.cumsum(0) % 2 == 1))

    parts = map(binary, data._replace(train=_first(data.train, 0.2)))
    return Problem(Splits(*parts), partial(_small_convnet, 1))


def utterances(dialogues: Splits) -> Problem:
    """Each turn on its own."""
    turns = (Split(d.inputs[..., 1:], d.labels).take(d.labels != text.PADDING) for d in dialogues)
    return _from_text(Splits(*turns), len(text.EMOTIONS))


def ratings(data: Splits) -> Problem:
    return _from_text(data, data.train.labels.shape[1])


def nodes(graph: Data) -> Problem:
    """The inputs are the nodes' numbers."""
    whole = Split(torch.arange(len(graph.y)), graph.y)
    data = Splits(*map(whole.take, (graph.train_mask, graph.val_mask, graph.test_mask)))
    features, classes = graph.x.to_sparse_csr(), int(graph.y.max()) + 1
    return Problem(data, partial(_OnGraph, features, graph.edge_index, classes))


def episodes(data: Splits) -> Problem:
    """Each input is a whole 5-way 5-shot episode."""

    def drawn(split: Split) -> Split:
        count = min(_EPISODES, len(split.labels))
        index = torch.stack(list(islice(few_shot.episodes(split.labels, seed=0), count)))
        index = index[..., : few_shot.SHOTS + _QUERIES]
        labels = few_shot.episode_labels(index.shape[2] - few_shot.SHOTS)
        return Split(split.inputs[index], labels.repeat(count, 1))

    return Problem(Splits(*map(drawn, data)), _SmallProtoNet)


def pretrained_and_pictures(folder: Path) -> tuple[ResNet, Splits]:
    network = resnet18()
    network.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    return network, images.fashion_mnist(folder)


def fine_tuning(source: tuple[ResNet, Splits]) -> Problem:
    """ResNet-18's second stage under a new head. What lies below is frozen, so it is run once."""
    network, (train, validation, test) = source
    frozen = nn.Sequential(*list(network.children())[:5])

    def encoded(split: Split) -> Split:
        coloured = (split.inputs.expand(-1, 3, -1, -1) / 255 - 0.45) / 0.225
        return Split(predict(frozen, Split(coloured, split.labels)), split.labels)

    def model(stage: nn.Module) -> nn.Module:
        return nn.Sequential(deepcopy(stage), nn.Flatten(), nn.Linear(128 * 4 * 4, 10))

    parts = _first(train, 1 / 55), _first(validation, 0.4), _first(test, 0.4)
    return Problem(Splits(*map(encoded, parts)), partial(model, network.layer2))


def with_wrong_labels(problem: Problem, share: float) -> Problem:
    """``share`` of the training labels become another class, the same ones in every run."""
    (inputs, labels), generator = problem.data.train, torch.Generator().manual_seed(0)
    classes = int(labels.max()) + 1
    wrong = torch.randperm(len(labels), generator=generator) < round(share * len(labels))
    shifts = torch.randint(1, classes, labels.shape, generator=generator)
    train = Split(inputs, (labels + wrong * shifts) % classes)
    return problem._replace(data=problem.data._replace(train=train))


def _first(split: Split, share: float) -> Split:
    return split.take(slice(max(4, round(share * len(split.labels)))))


def _from_text(data: Splits, outputs: int) -> Problem:
    def model(features: int) -> nn.Module:
        hidden = nn.Linear(features, 100), nn.ReLU(), nn.Dropout()
        return nn.Sequential(*hidden, nn.Linear(100, outputs))

    return Problem(data, partial(model, data.train.inputs.shape[1]))


def _small_convnet(outputs: int) -> nn.Module:
    """Of LeNet's size. It strides where LeNet pools, and so runs three times as fast."""
    convolutions = nn.Conv2d(1, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()
    head = nn.Flatten(), nn.Linear(16 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, outputs)
    return nn.Sequential(*convolutions, *head)


class _SmallProtoNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for before, after in ((1, 16), (16, 32), (32, 32), (32, 32)):
            self.body.extend([nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()])

    def forward(self, episodes: Tensor) -> Tensor:
        features = self.body(episodes.flatten(0, 2)).reshape(*episodes.shape[:3], -1)
        return few_shot.by_prototypes(features).mT


class _OnGraph(nn.Module):
    def __init__(self, features: Tensor, edges: Tensor, classes: int) -> None:
        super().__init__()
        self.network = GCN(features.shape[1], 16, 2, classes, dropout=0.5, cached=True)
        # A function, so that copies of the model share the graph.
        self.inputs: Callable[[torch.device], tuple[Tensor, Tensor]] = lambda device: (
            features.to(device),
            edges.to(device),
        )

    def forward(self, nodes: Tensor) -> Tensor:
        logits: Tensor = self.network(*self.inputs(nodes.device))
        return logits[nodes]
