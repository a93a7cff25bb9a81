"""The examples' integration code follows the plain loop, with accumulation and a resume."""

import runpy
from functools import cache, partial

import lightning
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from tests import helpers as h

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


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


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


def test_wrapping_after_prepare_is_refused():
    model = h.make_model()
    with pytest.raises(TypeError, match="Wrap first"):
        h.wrap("retro", model, Accelerator(cpu=True).prepare(h.sgd(model.parameters())))


def arguments(folder, **changes):
    return TrainingArguments(
        folder,
        max_steps=8,
        save_steps=4,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        **changes,
    )


@h.each_snapshot
def test_transformers_trainer_on_a_language_model(kind, tmp_path):
    def tiny_gpt():
        torch.manual_seed(0)
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
        sizes = {"vocab_size": 11, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
        return GPT2LMHeadModel(GPT2Config(**sizes, **dropouts)).double()

    tokens = torch.randint(11, (32, 6))
    labels = tokens.where(torch.rand(32, 6) < 0.7, -100)  # Micro-batches differ in their counts.
    labels[:, 0] = -100
    data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    for resume_from in (None, tmp_path / "checkpoint-4"):
        model, settings = tiny_gpt(), arguments(tmp_path, per_device_train_batch_size=2)
        trainer = example("transformers")["LookBackTrainer"](
            model, settings, train_dataset=data, optimizers=(h.wrap(kind, model), None)
        )
        trainer.train(resume_from_checkpoint=resume_from)

    literal = h.reference(kind, tiny_gpt())
    for x, y in zip(tokens.split(4), labels[:, 1:].split(4), strict=True):

        def forward(net, x=x, y=y):
            return net(x).logits[:, :-1][y != -100]

        literal.model.zero_grad()
        output, kept = forward(literal.model), y[y != -100]
        (F.cross_entropy(output, kept) + literal.term(output, kept, forward)).backward()
        nn.utils.clip_grad_norm_(literal.model.parameters(), 1.0)
        literal.step()
    h.assert_same(model, literal.model, 1e-6)  # Transformers takes its loss in float32.


@h.each_memory
def test_transformers_trainer_with_a_memory(kind, tmp_path):
    class WithMemory(Trainer):
        def compute_loss(self, model, inputs, **_):
            return h.total_loss(opt, model, inputs["batch"])

    settings = partial(arguments, per_device_train_batch_size=1, remove_unused_columns=False)
    for resume_from in (None, tmp_path / "checkpoint-4"):
        model = h.make_model()
        opt = h.wrap(kind, model)
        trainer = WithMemory(
            model,
            settings(tmp_path, max_grad_norm=0),
            lambda batches: {"batch": batches[0]},
            BATCHES,
            optimizers=(opt, None),
        )
        trainer.train(resume_from_checkpoint=resume_from)
    h.assert_same(model, two_epochs_by_the_reference(kind))
