"""DCGAN's generator and discriminator (Radford et al., 2015), for 32 x 32 images."""

from torch import nn

NOISE = 100


def generator(inputs: int, channels: int, width: int) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Unflatten(1, (inputs, 1, 1))]
    for before, after, stride in (
        (inputs, 4 * width, 1),
        (4 * width, 2 * width, 2),
        (2 * width, width, 2),
    ):
        grow = nn.ConvTranspose2d(before, after, 4, stride, stride - 1, bias=False)
        layers += [grow, nn.BatchNorm2d(after), nn.ReLU()]
    return _initialised(*layers, nn.ConvTranspose2d(width, channels, 4, 2, 1), nn.Tanh())


def discriminator(channels: int, outputs: int, width: int) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)]
    for before in (width, 2 * width):
        shrink = nn.Conv2d(before, 2 * before, 4, 2, 1, bias=False)
        layers += [shrink, nn.BatchNorm2d(2 * before), nn.LeakyReLU(0.2)]
    return _initialised(*layers, nn.Conv2d(4 * width, outputs, 4), nn.Flatten())


def _initialised(*layers: nn.Module) -> nn.Sequential:
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, std=0.02)
    return nn.Sequential(*layers)
