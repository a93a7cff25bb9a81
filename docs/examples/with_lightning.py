"""Lightning: train with the term, and validate and export the averaged weights."""

from contextlib import ExitStack

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from retroopt import DistillWrapper, WithIndex, load_past_weights


class Classifier(lightning.LightningModule):
    """For any wrapper."""

    def __init__(self, net, wrapper=DistillWrapper):
        super().__init__()
        self.net, self.wrapper = net, wrapper

    def configure_optimizers(self):
        return self.wrapper(torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5), self)

    def training_step(self, batch):
        index, (x, y) = batch
        opt, out = self.optimizers(), self.net(x)
        loss = F.cross_entropy(out, y)
        term = opt.loss(out, y, lambda module: module.net(x), index=index, ignore_index=-100)
        self.log_dict({"loss": loss, "term": term})
        return loss + term

    def validation_step(self, batch):
        _, (x, y) = batch
        self.log("val_loss", F.cross_entropy(self.net(x), y), batch_size=len(y), sync_dist=True)


class AveragedClassifier(Classifier):
    """For a wrapper that averages the weights. Outside fit(), the module holds that average."""

    # Not on_validation_start and on_validation_end: checkpoints are saved between those.
    def on_validation_epoch_start(self):
        self.past = ExitStack()
        if self.trainer.state.fn == "fit":
            self.past.enter_context(self.optimizers().past_weights())

    def on_validation_epoch_end(self):
        self.past.close()

    def on_load_checkpoint(self, checkpoint):
        resuming = self._trainer is not None and self.trainer.state.fn == "fit"
        if not resuming:
            self.load_state_dict(checkpoint["state_dict"])
            load_past_weights(self, checkpoint["optimizer_states"][0])
            checkpoint["state_dict"] = self.state_dict()  # Lightning loads this next.

    def on_train_end(self):
        self.load_state_dict(self.optimizers().past_state_dict())


if __name__ == "__main__":
    x, module = torch.randn(640, 4), AveragedClassifier(nn.Linear(4, 4))
    train, validation = (TensorDataset(part, part.argmax(1)) for part in x.split(512))
    train = DataLoader(WithIndex(train), batch_size=16, shuffle=True)
    validation = DataLoader(WithIndex(validation), batch_size=128)
    best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="val_loss")
    trainer = lightning.Trainer(
        max_epochs=6, accumulate_grad_batches=2, callbacks=best, logger=False
    )
    trainer.fit(module, train, validation)
    trainer.validate(module, validation, ckpt_path=best.best_model_path)
    torch.save(module.net.state_dict(), "averaged.pt")
    print(f"accuracy: {(module.net(x).argmax(1) == x.argmax(1)).float().mean():.2f}")
