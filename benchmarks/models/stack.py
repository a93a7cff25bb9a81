"""Several networks of one shape, run side by side as one."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WITHIN_A_CHANNEL = (nn.ReLU, nn.Tanh, nn.Sigmoid, nn.MaxPool2d, nn.AdaptiveAvgPool2d, nn.Flatten)
_FEW_CHANNELS = 8


class Stack(nn.Module):
    """Each member has its own channels of every layer, so no member sees another.

    It takes (batch, members x channels, height, width), and gives (members, classes, batch), which
    is the shape that cross-entropy reads as one position for each member and sample.
    """

    def __init__(self, members: Sequence[nn.Module], for_gpu: bool) -> None:
        super().__init__()
        convolutions = (m for m in members[0].modules() if isinstance(m, nn.Conv2d))
        banded = for_gpu and all(map(_BandedConvolutions.suit, convolutions))
        self.net = _joined(members, banded)
        if not banded:
            self.net.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.net(images)
        return logits.mT


def _joined(layers: Sequence[Any], banded: bool) -> nn.Module:
    first, count = layers[0], len(layers)
    joined: nn.Module = deepcopy(first)
    if isinstance(first, nn.Linear):
        return _Linears(layers)
    if isinstance(first, nn.Conv2d) and banded:
        return _BandedConvolutions(layers)
    if isinstance(first, nn.Conv2d | nn.BatchNorm2d):
        for name, tensor in joined.state_dict(keep_vars=True).items():
            if tensor.ndim:
                tensor.data = torch.cat([getattr(layer, name) for layer in layers]).detach()
        for size in vars(joined).keys() & {"in_channels", "out_channels", "groups", "num_features"}:
            setattr(joined, size, count * getattr(joined, size))
    elif children := dict(first.named_children()):
        for name in children:
            setattr(joined, name, _joined([getattr(layer, name) for layer in layers], banded))
    elif not (isinstance(first, _WITHIN_A_CHANNEL) or (type(first) is nn.Dropout and not first.p)):
        raise ValueError(f"{first} cannot be stacked. Run this workload without --stack.")
    return joined


def _stacked(layers: Sequence[nn.Module], name: str) -> nn.Parameter:
    return nn.Parameter(torch.stack([getattr(layer, name).detach() for layer in layers]))


class _Linears(nn.Module):
    """Gives (members, batch, features), from that shape or from a flattened image."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.weight, self.bias = _stacked(layers, "weight"), _stacked(layers, "bias")

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            x = x.unflatten(1, (len(self.weight), -1)).transpose(0, 1)
        return torch.baddbmm(self.bias[:, None], x, self.weight.mT)


class _BandedConvolutions(nn.Module):
    """Each row of the output is a product of some rows of the input with a band matrix.

    That wastes arithmetic on zeros, but cuDNN is slower still with groups of so few channels.
    """

    def __init__(self, layers: Sequence[nn.Conv2d]) -> None:
        super().__init__()
        self.weight, self.bias = _stacked(layers, "weight"), _stacked(layers, "bias")
        self.padding = int(layers[0].padding[0])

    @staticmethod
    def suit(layer: nn.Conv2d) -> bool:
        square = len(set(layer.kernel_size)) == len(set(layer.padding)) == 1
        simple = {*layer.stride, *layer.dilation, layer.groups} == {1} and layer.bias is not None
        return square and simple and layer.in_channels < _FEW_CHANNELS

    def forward(self, x: Tensor) -> Tensor:
        members, outputs, _, size, _ = self.weight.shape
        batch, width, pad = len(x), x.shape[3], self.padding
        # bands[j, w, v] says whether column j of the kernel joins input column w to output v.
        diagonal = torch.eye(width + 2 * pad, dtype=x.dtype, device=x.device)[pad : pad + width]
        bands = diagonal.unfold(1, size, 1).permute(2, 0, 1)
        matrices = torch.einsum("mocij,jwv->mciwov", self.weight, bands).flatten(4).flatten(1, 3)
        padded = F.pad(x, (0, 0, pad, pad)) if pad else x
        windows = padded.unflatten(1, (members, -1)).unfold(3, size, 1)
        rows = windows.permute(1, 0, 3, 2, 5, 4).flatten(3).flatten(1, 2)
        products: Tensor = (rows @ matrices).view(members, batch, -1, outputs, bands.shape[2])
        return products.permute(1, 0, 3, 2, 4).flatten(1, 2) + self.bias.view(-1, 1, 1)
