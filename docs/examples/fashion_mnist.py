"""Train LeNet on Fashion-MNIST with the retrospective loss, in under a minute on two cores.

    python docs/examples/fashion_mnist.py [FOLDER]

FOLDER holds the data set's four files. By default it is that of Debian's dataset-fashion-mnist.
"""

import gzip
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from retroopt import RetroWrapper

EPOCHS, BATCH_SIZE = 3, 64
folder = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist")


def read(name: str, header: int) -> torch.Tensor:
    content = bytearray(gzip.decompress((folder / name).read_bytes()))
    return torch.frombuffer(content, dtype=torch.uint8, offset=header)


def load(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    images = read(f"{part}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 255
    return images, read(f"{part}-labels-idx1-ubyte.gz", 8).long()


torch.manual_seed(0)
(images, labels), (test_images, test_labels) = load("train"), load("t10k")
model = nn.Sequential(
    *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
    *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
)
opt = RetroWrapper(torch.optim.Adam(model.parameters()), model)
steps = -(-len(labels) // BATCH_SIZE)
schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 5e-3, epochs=EPOCHS, steps_per_epoch=steps)

for epoch in range(1, EPOCHS + 1):
    for batch in torch.randperm(len(labels)).split(BATCH_SIZE):
        x, y = images[batch], labels[batch]
        loss = opt.step(lambda net: net(x), target=y, criterion=F.cross_entropy)
        schedule.step()
    print(f"epoch {epoch}: loss {loss:.3f}, term {opt.last_term:.3f}")

with torch.no_grad():
    wrong = model.eval()(test_images).argmax(1) != test_labels
print(f"test error: {100 * wrong.float().mean():.2f}%")
