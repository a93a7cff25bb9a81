"""Tiny models with each kind of head, and the plain loop that the trainer must follow."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers as tf
from torch.utils.data import SequentialSampler

from retroopt.transformers import LookBackTrainer
from tests import helpers as h

SAMPLES, LENGTH, WORDS, CLASSES, STEPS = h.SAMPLES, 6, 11, 3, 6
_random = torch.Generator().manual_seed(0)
TOKENS = torch.randint(1, WORDS, (SAMPLES, LENGTH), generator=_random)
LABELS = torch.randint(CLASSES, (SAMPLES,), generator=_random)
VALUES = torch.randn(SAMPLES, CLASSES, generator=_random)
IMAGES = torch.randn(SAMPLES, 1, 4, 4, generator=_random)
KEPT = torch.rand(SAMPLES, LENGTH, generator=_random) < 0.6  # Batches differ in their counts.
KEPT[:, 2] = True
WORD_LABELS, TAGS = TOKENS.where(KEPT, -100), (TOKENS % CLASSES).where(KEPT, -100)

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER = SIZES | {"intermediate_size": 8, "initializer_range": 0.3}


def bert(head, dropout=0.0, num_labels=CLASSES, **options):
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = tf.BertConfig(
        vocab_size=WORDS, num_labels=num_labels, **ENCODER, **dropouts, **options
    )
    return getattr(tf, f"BertFor{head}")(config)


def vit():
    shape = {"image_size": 4, "patch_size": 2, "num_channels": 1}
    return tf.ViTForImageClassification(tf.ViTConfig(num_labels=CLASSES, **ENCODER, **shape))


def gpt():
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = tf.GPT2Config(vocab_size=WORDS, initializer_range=0.3, **SIZES, **dropouts)
    return tf.GPT2LMHeadModel(config)


def bart_decoder():
    sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    config = tf.BartConfig(vocab_size=WORDS, dropout=0.0, init_std=0.3, encoder_layers=1, **sizes)
    return tf.BartForCausalLM(config)


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(vocab_size=WORDS, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return tf.T5ForConditionalGeneration(config)


class Task(NamedTuple):
    build: Callable
    columns: dict
    activation: str = "softmax"
    shifts: bool = False

    def model(self):
        torch.manual_seed(0)
        return self.build()

    def rows(self):
        return [{name: x[i] for name, x in self.columns.items()} for i in range(SAMPLES)]

    def batch(self, index):
        return {name: x[index] for name, x in self.columns.items()}

    def for_kind(self, kind):
        """The class memory pulls only once classes are fitted, so give it labels that are."""
        if kind != "class-memory":
            return self
        labels, guesses = self.columns["labels"], self.model()(**self.columns).logits.argmax(-1)
        return self._replace(columns=self.columns | {"labels": guesses.where(labels >= 0, labels)})

    def output(self, net, batch):
        logits = net(**batch).logits
        return (logits[:, :-1] if self.shifts else logits).flatten(0, -2)

    def target(self, batch):
        labels = batch["labels"][:, 1:] if self.shifts else batch["labels"]
        return labels.flatten() if self.activation == "softmax" else labels.view(len(labels), -1)

    def summed_loss(self, output, target):
        """With the number of positions."""
        if self.activation == "softmax":
            return F.cross_entropy(output, target, reduction="sum"), (target != -100).sum()
        loss = F.mse_loss if self.activation == "identity" else F.binary_cross_entropy_with_logits
        return loss(output, target, reduction="sum"), target.numel()


def text(labels, **more):
    return {"input_ids": TOKENS, "labels": labels, **more}


classifier = partial(bert, "SequenceClassification")
_decoder_inputs = F.pad(WORD_LABELS.clamp(min=0), (1, -1))
TASKS = {
    "single-label": Task(classifier, text(LABELS)),
    "multi-label": Task(classifier, text((VALUES > 0).float()), "sigmoid"),
    "regression": Task(partial(classifier, num_labels=1), text(VALUES[:, 0]), "identity"),
    "tokens": Task(partial(bert, "TokenClassification"), text(TAGS)),
    "images": Task(vit, {"pixel_values": IMAGES, "labels": LABELS}),
    "masked": Task(partial(bert, "MaskedLM"), text(WORD_LABELS)),
    "causal": Task(gpt, text(WORD_LABELS), shifts=True),
    "causal, unshifted": Task(bart_decoder, text(WORD_LABELS)),
    "seq2seq": Task(t5, text(WORD_LABELS, decoder_input_ids=_decoder_inputs)),
}
CLASSIFY = TASKS["single-label"]


class InOrder(LookBackTrainer):
    def _get_train_sampler(self, dataset=None):
        return SequentialSampler(range(SAMPLES))


def arguments(folder, **changes):
    """Two epochs of three steps, unless the sizes are changed."""
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.03,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    kind = changes.pop("kind", tf.TrainingArguments)
    return kind(str(folder), **settings | changes)


def wrap(kind, **changes):
    return lambda optimizer, model: h.wrap(kind, model, optimizer, **changes)


def trainer(task, folder, kind=None, settings=(), base=InOrder, **options):
    options = {"train_dataset": task.rows(), "wrap": kind and wrap(kind)} | options
    return base(task.model(), arguments(folder, **dict(settings)), **options)


def logged(trainer, name):
    return torch.tensor([entry[name] for entry in trainer.state.log_history if name in entry])


def batches(step, size=4, count=2):
    return (torch.arange(size * count) + step * size * count).remainder(SAMPLES).split(size)


def plain_loop(task, kind, worth, size=4, count=2, task_loss=None):
    """Task loss and term are both summed over a batch, and both multiplied by its ``worth``.

    Returns the model, and each step's task loss and term.
    """
    model, history = task.model(), []
    opt = wrap(kind)(torch.optim.SGD(model.parameters(), lr=0.03), model)
    for step in range(STEPS):
        opt.zero_grad()
        totals = torch.zeros(2)
        for index in batches(step, size, count):
            batch = task.batch(index)
            output, target = task.output(model, batch), task.target(batch)
            loss, positions = task.summed_loss(output, target)
            options = {"index": index, "activation": task.activation, "reduction": "sum"}
            term = opt.loss(output, target, lambda net: task.output(net, batch), **options)
            loss = task_loss(output, target) if task_loss else loss
            parts = torch.stack([loss, term]) * worth(step, index, positions)
            parts.sum().backward()
            totals += parts.detach()
        opt.step()
        history.append(totals)
    return model, *torch.stack(history).T


def worth_in_a_plain_trainer(task, folder, settings=(), task_loss=None, **options):
    """What Transformers multiplies each batch's summed loss by, read off a plain Trainer."""
    found, model = {}, task.model()

    class Watched(tf.Trainer):
        _get_train_sampler = InOrder._get_train_sampler

        def training_step(self, net, inputs, *rest):
            with torch.no_grad():
                pair = task.output(model, inputs), task.target(inputs)
                summed = task_loss(*pair) if task_loss else task.summed_loss(*pair)[0]
            loss = super().training_step(net, inputs, *rest)
            found.setdefault(self.state.global_step, []).append(float(loss / summed))
            return loss

    settings = arguments(folder, **dict(settings) | {"max_steps": 3, "learning_rate": 0.0})
    Watched(model, settings, train_dataset=task.rows(), **options).train()
    return [worth for step in range(3) for worth in found[step]]


def assert_follows(trainer, model, losses, terms):
    assert terms.abs().max() > 1e-5
    h.assert_same(trainer.model, model, 2e-5)
    steps = len(logged(trainer, "loss"))
    torch.testing.assert_close(logged(trainer, "loss"), losses[-steps:], atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(logged(trainer, "term"), terms[-steps:], atol=2e-6, rtol=2e-3)
