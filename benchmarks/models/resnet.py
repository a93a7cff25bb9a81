"""The CIFAR ResNets of He et al. (2016), built from torchvision's block."""

from torch import nn
from torchvision.models.resnet import BasicBlock, conv1x1, conv3x3


def cifar_resnet(depth: int, channels: int = 3, outputs: int = 10) -> nn.Sequential:
    """``depth`` is 6n + 2. Shortcuts that change the shape are projections."""
    layers: list[nn.Module] = [conv3x3(channels, 16), nn.BatchNorm2d(16), nn.ReLU(inplace=True)]
    for width in (16, 32, 64):
        blocks = (depth - 2) // 6
        if width > 16:
            shortcut = nn.Sequential(conv1x1(width // 2, width, 2), nn.BatchNorm2d(width))
            layers.append(BasicBlock(width // 2, width, 2, shortcut))
            blocks -= 1
        layers += [BasicBlock(width, width) for _ in range(blocks)]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, outputs))
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    return network
