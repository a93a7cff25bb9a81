"""Lightning, with automatic optimization."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from retroopt import RetroWrapper, WithIndex


class Classifier(lightning.LightningModule):
    def __init__(self, net, wrapper=RetroWrapper):
        super().__init__()
        self.net, self.wrapper = net, wrapper

    def configure_optimizers(self):
        return self.wrapper(torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5), self)

    def training_step(self, batch):
        index, (x, y) = batch
        opt, out = self.optimizers(), self.net(x)
        term = opt.loss(out, y, lambda module: module.net(x), index=index)
        return F.cross_entropy(out, y) + term


if __name__ == "__main__":
    x, net = torch.randn(512, 4), nn.Linear(4, 4)
    loader = DataLoader(WithIndex(TensorDataset(x, x.argmax(1))), batch_size=16, shuffle=True)
    trainer = lightning.Trainer(
        max_epochs=4, accumulate_grad_batches=2, logger=False, enable_checkpointing=False
    )
    trainer.fit(Classifier(net), loader)
    print(f"accuracy: {(net(x).argmax(1) == x.argmax(1)).float().mean():.2f}")
