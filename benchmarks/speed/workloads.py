"""The models to time, each with one batch of generated data."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision import models

from benchmarks.models.resnet import cifar_resnet


class Workload(NamedTuple):
    model: nn.Module
    inputs: tuple[Tensor, ...]
    bf16: bool = False


class _Recurrent(nn.Module):
    def __init__(self, cell: type[nn.LSTM | nn.GRU], width: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(5000, width), nn.Linear(width, 10)
        self.cell = cell(width, width, num_layers=2, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.cell(self.embed(tokens))[0][:, -1])
        return logits


class _Transformer(nn.Module):
    """A classifier of sequences, or if ``causal`` a language model."""

    def __init__(self, layers: int, width: int, vocabulary: int, causal: bool = False) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
        self.embed, self.encoder = (
            nn.Embedding(vocabulary, width),
            nn.TransformerEncoder(layer, layers),
        )
        self.head, self.causal = nn.Linear(width, vocabulary if causal else 10), causal

    def forward(self, tokens: Tensor) -> Tensor:
        square = partial(nn.Transformer.generate_square_subsequent_mask, device=tokens.device)
        mask = square(tokens.shape[1]) if self.causal else None
        hidden = self.encoder(self.embed(tokens), mask, is_causal=self.causal)
        logits: Tensor = self.head(hidden.flatten(0, 1) if self.causal else hidden.mean(1))
        return logits


class _Gcn(nn.Module):
    """On dense features and a list of weighted edges, as a library that passes messages has it."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.dropout = nn.Linear(1433, 16), nn.Linear(16, 7), nn.Dropout()

    def forward(self, features: Tensor, edges: Tensor, weights: Tensor) -> Tensor:
        def spread(x: Tensor) -> Tensor:
            messages, ends = weights * x.index_select(0, edges[0]), edges[1, :, None]
            return torch.zeros_like(x).scatter_add_(0, ends.expand_as(messages), messages)

        return spread(self.second(self.dropout(spread(self.first(features)).relu())))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def _lenet(classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)),
    )


def _images(model: nn.Module, *shape: int, bf16: bool = False) -> Workload:
    return Workload(model, (torch.randn(shape),), bf16)


def _tokens(model: nn.Module, *shape: int, bf16: bool = False) -> Workload:
    return Workload(model, (torch.randint(5000, shape),), bf16)


def _cora_sized() -> Workload:
    nodes, edges = 2708, 10556 + 2708  # With a loop at each node.
    graph = torch.randint(nodes, (2, edges)), torch.rand(edges, 1) / 2
    return Workload(_Gcn(), (torch.rand(nodes, 1433), *graph))


TUNED_ON: dict[str, Callable[[], Workload]] = {
    "mlp": lambda: _images(mlp(), 32, 64),
    "lenet": lambda: _images(_lenet(10), 32, 1, 28, 28),
    "lenet-1000": lambda: _images(_lenet(1000), 32, 1, 28, 28),
    "resnet-20": lambda: _images(cifar_resnet(20), 32, 3, 32, 32),
    "resnet-110": lambda: _images(cifar_resnet(110), 16, 3, 32, 32),
    "gcn": _cora_sized,
    "lstm": lambda: _tokens(_Recurrent(nn.LSTM, 128), 32, 32),
    "encoder": lambda: _tokens(_Transformer(4, 128, 5000), 16, 64),
}
HELD_OUT: dict[str, Callable[[], Workload]] = {
    "mobilenet": lambda: _images(models.mobilenet_v2(num_classes=100), 8, 3, 64, 64),
    "gru": lambda: _tokens(_Recurrent(nn.GRU, 64), 8, 24),
}
FOR_GPU: dict[str, Callable[[], Workload]] = {
    "resnet-50": lambda: _images(models.resnet50(), 128, 3, 224, 224, bf16=True),
    "gpt-2": lambda: _tokens(_Transformer(12, 768, 50257, causal=True), 4, 1024, bf16=True),
}
WORKLOADS = TUNED_ON | HELD_OUT | FOR_GPU
