"""The examples' integration code follows the plain loop, with accumulation and a resume."""

import runpy
from functools import cache

import lightning
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from transformers import Trainer

from tests import helpers as h
from tests.trainer.tasks import arguments

pytestmark = pytest.mark.filterwarnings("ignore")
BATCHES = h.make_batches(8)
QUIET = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


@cache
def example(name):
    return runpy.run_path(h.ROOT / "docs" / "examples" / f"with_{name}.py")


def loader():
    return DataLoader([(index, (x, y)) for index, x, y in BATCHES], batch_size=None)


def two_epochs_by_the_reference(kind):
    return h.train_reference(h.reference(kind, h.make_model()), BATCHES * 2, accumulate=2)


@h.each_kind
@pytest.mark.parametrize("scaled", [False, True])
def test_lightning(kind, scaled, tmp_path):
    for epochs, resume_from in ((1, None), (2, tmp_path / "last.ckpt")):
        net = h.make_model()
        module = example("lightning")["Classifier"](net, lambda o, m: h.wrap(kind, m, o))
        scaling = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))] if scaled else []
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accumulate_grad_batches=2,
            accelerator="cpu",
            plugins=scaling,
            **QUIET,
        )
        trainer.fit(module, loader(), ckpt_path=resume_from, weights_only=True)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    h.assert_same(net, two_epochs_by_the_reference(kind))

    module.optimizers().weight = 0.25  # A write to Lightning's proxy reaches the wrapper.
    assert (trainer.optimizers[0].weight, module.optimizers().steps) == (0.25, 8)


def average_after(epochs):
    model = h.make_model()
    opt = h.wrap("distill", model)
    for start in range(0, 8 * epochs, 2):
        opt.zero_grad()
        for batch in (BATCHES * epochs)[start : start + 2]:
            (h.total_loss(opt, model, batch) / 2).backward()
        opt.step()
    model.load_state_dict(opt.past_state_dict())
    return model


def test_lightning_validates_and_exports_the_averaged_weights(tmp_path):
    kind = example("lightning")["AveragedClassifier"]

    def start(epochs):
        saving = ModelCheckpoint(tmp_path, "{epoch}", monitor="val_loss", save_top_k=-1)
        options = QUIET | {"enable_checkpointing": True, "accumulate_grad_batches": 2}
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", callbacks=saving, **options
        )
        return trainer, kind(h.make_model(), lambda o, m: h.wrap("distill", m, o))

    def loss_after(epochs):
        _, x, y = map(torch.cat, zip(*BATCHES, strict=True))
        return pytest.approx(F.cross_entropy(average_after(epochs)(x), y).item())

    first = tmp_path / "epoch=0.ckpt"
    for epochs, resume_from in ((1, None), (2, first)):
        trainer, module = start(epochs)
        trainer.fit(module, loader(), loader(), ckpt_path=resume_from)
        assert trainer.callback_metrics["val_loss"].item() == loss_after(epochs)
        h.assert_same(module.net, average_after(epochs))

    assert trainer.validate(module, loader())[0]["val_loss"] == loss_after(2)
    for used, its_module in ((trainer, module), start(1)):
        assert used.validate(its_module, loader(), first)[0]["val_loss"] == loss_after(1)
    h.assert_same(kind.load_from_checkpoint(first, net=h.make_model()).net, average_after(1))


@h.each_kind
def test_fabric(kind, tmp_path):
    for resuming in (False, True):
        fabric, net = Fabric(accelerator="cpu", precision="64-true"), h.make_model()
        model, optimizer = fabric.setup(net, h.wrap(kind, net))
        state = {"model": model, "optimizer": optimizer}
        if resuming:
            fabric.load(tmp_path / "last.ckpt", state)
        example("fabric")["train_epoch"](fabric, model, optimizer, loader())
        fabric.save(tmp_path / "last.ckpt", state)
    h.assert_same(net, two_epochs_by_the_reference(kind), 1e-6)  # Fabric's outputs are float32.
    if kind == "distill":
        example("fabric")["export_average"](fabric, model, optimizer, tmp_path / "average.pt")
        exported = torch.load(tmp_path / "average.pt")["model"]
        torch.testing.assert_close(exported, average_after(2).state_dict())


@h.each_kind
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate(kind, precision, tmp_path):
    for resuming in (False, True):
        accelerator = Accelerator(
            gradient_accumulation_steps=2, cpu=True, mixed_precision=precision
        )
        model = h.make_model()
        wrapper = h.wrap(kind, model)
        model, optimizer, batches = accelerator.prepare(model, wrapper, loader())
        if resuming:
            accelerator.load_state(tmp_path)
        example("accelerate")["train_epoch"](accelerator, model, optimizer, wrapper, batches)
        accelerator.save_state(tmp_path)
    # Autocast leaves float64 alone, so this tests the replaced forward and not the rounding.
    h.assert_same(model, two_epochs_by_the_reference(kind))
    if kind == "distill":
        example("accelerate")["export_average"](accelerator, model, wrapper, tmp_path / "average")
        exported = load_file(tmp_path / "average" / "model.safetensors")
        torch.testing.assert_close(exported, average_after(2).state_dict())


def test_wrapping_after_prepare_is_refused():
    model = h.make_model()
    with pytest.raises(TypeError, match="Wrap first"):
        h.wrap("retro", model, Accelerator(cpu=True).prepare(h.sgd(model.parameters())))


@h.each_memory
def test_transformers_trainer_with_a_memory(kind, tmp_path):
    """A plain Trainer, given a wrapper and a term by hand."""

    class WithMemory(Trainer):
        def compute_loss(self, model, inputs, **_):
            return h.total_loss(opt, model, inputs["batch"])

    settings = {"max_steps": 8, "save_strategy": "steps", "save_steps": 4}
    settings |= {"per_device_train_batch_size": 1, "remove_unused_columns": False}
    for resume_from in (None, tmp_path / "checkpoint-4"):
        model = h.make_model()
        opt = h.wrap(kind, model)
        trainer = WithMemory(
            model,
            arguments(tmp_path, **settings, train_sampling_strategy="sequential"),
            lambda batches: {"batch": batches[0]},
            BATCHES,
            optimizers=(opt, None),
        )
        trainer.train(resume_from_checkpoint=resume_from)
    h.assert_same(model, two_epochs_by_the_reference(kind))
