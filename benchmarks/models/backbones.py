"""torchvision's networks, fitted to small images, and the few-shot literature's ConvNets."""

from torch import nn
from torchvision import models


def resnet(depth: int, channels: int, outputs: int | None, *, small: bool = True) -> nn.Module:
    """``small`` keeps the stem from shrinking the image. With no ``outputs``, gives features."""
    network = models.get_model(f"resnet{depth}", num_classes=outputs or 1)
    if small:
        network.conv1, network.maxpool = nn.Conv2d(channels, 64, 3, 1, 1, bias=False), nn.Identity()
    if outputs is None:
        network.fc = nn.Identity()
    result: nn.Module = network
    return result


def vgg11(channels: int, outputs: int) -> nn.Sequential:
    features = models.vgg.make_layers(models.vgg.cfgs["A"], batch_norm=True)
    features[0] = nn.Conv2d(channels, 64, 3, padding=1)
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, outputs))


def convnet(depth: int, channels: int) -> nn.Sequential:
    """Conv4 or Conv6: blocks of 64 filters, of which the first four pool."""
    layers: list[nn.Module] = []
    for block in range(depth):
        convolution = nn.Conv2d(64 if block else channels, 64, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(64), nn.ReLU(), *[nn.MaxPool2d(2)] * (block < 4)]
    return nn.Sequential(*layers, nn.Flatten())


def strided(outputs: int) -> nn.Sequential:
    """Three convolutions that each halve the image. It trains in seconds."""
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, outputs))
