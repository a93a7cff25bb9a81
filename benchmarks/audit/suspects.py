"""Audit Fashion-MNIST's own training labels."""

from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

from retroopt import AuditResult, LabelAudit
from retroopt._studies.data import Split

CLASSES = [
    *("T-shirt/top", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
]
_EPOCHS, _BATCH, _SHOWN = 8, 128, 24


def audited(train: Split) -> AuditResult:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)),
    ).to(memory_format=torch.channels_last)
    size = len(train.labels)
    audit = LabelAudit(size, class_names=CLASSES)
    batches = [index for _ in range(_EPOCHS) for index in torch.randperm(size).split(_BATCH)]
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for index in batches:
        images, labels = train.batch(index, "cpu")
        output = model(images)
        audit.update(output, labels, index)
        optimizer.zero_grad()
        F.cross_entropy(output, labels).backward()
        optimizer.step()
        schedule.step()
    return audit.compute()


def figures(result: AuditResult) -> dict[str, Any]:
    top = result.most_suspect(_SHOWN)
    return {
        "conclusion": result.conclusion,
        "confusions": [[CLASSES[a], CLASSES[b], count] for a, b, count in result.confusions[:5]],
        "most_suspect": top.tolist(),
    }


def picture(result: AuditResult, train: Split) -> Figure:
    figure = Figure((9.6, 4.9), layout="constrained")
    for axes, index in zip(figure.subplots(3, 8).flat, result.most_suspect(_SHOWN), strict=True):
        given, other = (CLASSES[labels[index]] for labels in (result.labels, result.alternative))
        axes.imshow(train.inputs[index, 0].numpy(), cmap="gray_r")
        axes.set(xticks=[], yticks=[])
        axes.set_title(f"{given}\n→ {other}", fontsize=9)
        axes.set_xlabel(str(int(index)), fontsize=8, color="grey", labelpad=1)
    return figure
