"""Accelerate: wrap first, and keep the wrapper, whose methods prepare() hides."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from retroopt import DistillWrapper, WithIndex


def train_epoch(accelerator, model, optimizer, wrapper, loader):
    for index, (x, y) in loader:
        with accelerator.accumulate(model):
            out = model(x)
            term = wrapper.loss(out, y, lambda net: net(x), index=index, ignore_index=-100)
            accelerator.backward(F.cross_entropy(out, y) + term)
            optimizer.step()
            optimizer.zero_grad()


def export_average(accelerator, model, wrapper, folder):
    with wrapper.past_weights():
        accelerator.save_model(model, folder)


if __name__ == "__main__":
    accelerator = Accelerator(gradient_accumulation_steps=2)
    x, model = torch.randn(512, 4), nn.Linear(4, 4)
    loader = DataLoader(WithIndex(TensorDataset(x, x.argmax(1))), batch_size=16, shuffle=True)
    wrapper = DistillWrapper(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), model)
    model, optimizer, loader = accelerator.prepare(model, wrapper, loader)
    for _ in range(6):
        train_epoch(accelerator, model, optimizer, wrapper, loader)
    export_average(accelerator, model, wrapper, "averaged")
    x = x.to(accelerator.device)
    with wrapper.past_weights(), torch.no_grad():
        accelerator.print(f"accuracy: {(model(x).argmax(1) == x.argmax(1)).float().mean():.2f}")
