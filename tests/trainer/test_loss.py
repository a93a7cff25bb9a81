"""With each head and each way to compute the loss, the trainer follows a plain loop."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from transformers.modeling_outputs import SequenceClassifierOutput

from retroopt import DistillWrapper
from retroopt.transformers import Head, LookBackMixin
from tests import helpers as h
from tests.trainer import tasks as t
from tests.trainer.tasks import CLASSIFY, TASKS

pytestmark = pytest.mark.filterwarnings("ignore")
CASES = [
    *((name, "distill") for name in TASKS),
    *(("single-label", kind) for kind in h.KINDS if kind != "distill"),
    ("multi-label", "distill-memory"),
    ("regression", "retro-memory"),
    ("tokens", "class-memory"),
    ("images", "class-memory"),
    ("causal", "retro"),
]


def expected(task, kind, folder, settings=(), task_loss=None, **options):
    worths = t.worth_in_a_plain_trainer(task, folder, settings, task_loss, **options)
    return t.plain_loop(task, kind, lambda _, index, __: worths[index[0] // 4], task_loss=task_loss)


def mean_of_means(step, index, positions):
    return 1 / positions / 2


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_each_head_follows_a_plain_loop_with_accumulation_and_resume(name, kind, tmp_path):
    task, settings = TASKS[name].for_kind(kind), {"save_strategy": "steps", "save_steps": 4}
    plain = expected(task, kind, tmp_path)
    whole, resumed = (t.trainer(task, tmp_path, kind, settings) for _ in range(2))
    whole.train()
    t.assert_follows(whole, *plain)
    resumed.train(str(tmp_path / "checkpoint-4"))
    h.assert_same(resumed.model, whole.model, 0)
    assert resumed.wrapper.steps == t.STEPS


@pytest.mark.parametrize("name", ["single-label", "images", "causal"])
def test_the_terms_share_does_not_depend_on_the_accumulation(name, tmp_path):
    shares = []
    for count in (1, 8):
        sizes = {"gradient_accumulation_steps": count, "per_device_train_batch_size": 8 // count}
        wrap = t.wrap("retro", warmup=0)
        trainer = t.trainer(TASKS[name], tmp_path, settings=sizes | {"max_steps": 1}, wrap=wrap)
        trainer.train()
        shares.append(t.logged(trainer, "term") / t.logged(trainer, "loss"))
    assert shares[0] > 0.1
    torch.testing.assert_close(*shares, rtol=1e-3, atol=0)


def test_a_short_last_step(tmp_path):
    task, settings = TASKS["causal"], {"gradient_accumulation_steps": 4, "max_steps": 2}
    trainer = t.trainer(task, tmp_path, settings=settings, wrap=t.wrap("retro", warmup=0, kappa=0))
    trainer.args.learning_rate = 0.0
    trainer.train()
    batch = task.batch(torch.arange(16, 24))
    output, target = task.output(trainer.model, batch), task.target(batch)
    term = trainer.wrapper.loss(output, target, lambda net: task.output(net, batch))
    share = t.logged(trainer, "term")[1] / t.logged(trainer, "loss")[1]
    torch.testing.assert_close(share, term / F.cross_entropy(output, target), rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", ["single-label", "tokens", "causal", "seq2seq"])
def test_label_smoothing(name, tmp_path):
    task, settings = TASKS[name], {"label_smoothing_factor": 0.2}
    smoothed = partial(F.cross_entropy, reduction="sum", label_smoothing=0.2)
    trainer = t.trainer(task, tmp_path, "retro", settings)
    trainer.train()
    t.assert_follows(trainer, *expected(task, "retro", tmp_path, settings, smoothed))


def flat(outputs, labels):
    return outputs.logits.flatten(0, -2), labels.flatten()


LOSS_FUNCTIONS = {
    "mean": lambda *pair, num_items_in_batch: F.cross_entropy(*flat(*pair)),
    "sum": lambda *pair, num_items_in_batch: F.cross_entropy(*flat(*pair), reduction="sum"),
    "over the step": lambda *pair, num_items_in_batch: (
        F.cross_entropy(*flat(*pair), reduction="sum") / int(num_items_in_batch)
    ),
}


@pytest.mark.parametrize("function", LOSS_FUNCTIONS)
@pytest.mark.parametrize("name", ["single-label", "causal"])
def test_compute_loss_func(name, function, tmp_path):
    task = TASKS[name]._replace(shifts=False)  # These functions do not shift.
    options = {"compute_loss_func": LOSS_FUNCTIONS[function]}
    trainer = t.trainer(task, tmp_path, "retro", **options)
    trainer.train()
    t.assert_follows(trainer, *expected(task, "retro", tmp_path, **options))


def test_a_loss_function_with_class_weights_that_divides_by_the_accumulation(tmp_path):
    criterion = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))

    def weighted(outputs, labels, num_items_in_batch):
        return criterion(outputs.logits, labels) / trainer.args.gradient_accumulation_steps

    trainer = t.trainer(CLASSIFY, tmp_path, "retro-memory", compute_loss_func=weighted)
    trainer.train()
    model = CLASSIFY.model()
    opt = h.wrap("retro-memory", model, torch.optim.SGD(model.parameters(), lr=0.03))
    for step in range(t.STEPS):
        opt.zero_grad()
        for index in t.batches(step):
            out, y = model(t.TOKENS[index]).logits, t.LABELS[index]
            (
                (criterion(out, y) + opt.loss(out, y, index=index, criterion=criterion)) / 2
            ).backward()
        opt.step()
    h.assert_same(trainer.model, model, 2e-5)


class OwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits, labels)
        return (loss, outputs) if return_outputs else loss


class Parent(OwnLoss, tf.Trainer):
    _get_train_sampler = t.InOrder._get_train_sampler


@pytest.mark.parametrize("bases", [(OwnLoss, t.InOrder), (LookBackMixin, Parent)])
def test_a_subclass_with_its_own_loss_on_either_side_of_the_mixin(bases, tmp_path):
    trainer = t.trainer(CLASSIFY, tmp_path, "retro", base=type("Own", bases, {}))
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    t.assert_follows(trainer, *t.plain_loop(CLASSIFY, "retro", mean_of_means))


def test_the_past_model_gets_the_inputs_that_compute_loss_gave_the_live_one(tmp_path):
    class Rescales(t.InOrder):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            pixels = inputs["pixel_values"]
            model(pixels + 1)  # Other calls, before and after, as for a consistency loss.
            outputs = model(pixels * 0.2, labels=inputs["labels"])
            model(pixels - 1)
            return (outputs.loss, outputs) if return_outputs else outputs.loss

    task = TASKS["images"]
    trainer = t.trainer(task, tmp_path, "distill", base=Rescales)
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    rescaled = task._replace(columns=task.columns | {"pixel_values": t.IMAGES * 0.2})
    t.assert_follows(trainer, *t.plain_loop(rescaled, "distill", mean_of_means))
    assert not trainer.model._forward_hooks


def test_one_logit_under_a_loss_of_ones_own_needs_its_activation(tmp_path):
    class Binary(t.InOrder):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs, labels = model(**inputs), inputs["labels"].sigmoid()
            loss = F.binary_cross_entropy_with_logits(outputs.logits[:, 0], labels)
            return (loss, outputs) if return_outputs else loss

    with pytest.raises(ValueError, match="Pass activation="):
        t.trainer(TASKS["regression"], tmp_path, "distill", base=Binary).train()


def test_a_model_without_a_config(tmp_path):
    class BagForSequenceClassification(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = torch.nn.EmbeddingBag(t.WORDS, t.CLASSES)

        def forward(self, input_ids, labels):
            logits = self.bag(input_ids)
            return SequenceClassifierOutput(F.cross_entropy(logits, labels), logits)

    task = CLASSIFY._replace(build=BagForSequenceClassification)
    trainer = t.trainer(task, tmp_path, "retro", audit=True)
    trainer.train()
    t.assert_follows(trainer, *t.plain_loop(task, "retro", mean_of_means))


def test_a_loss_that_is_set_on_the_instance(tmp_path):
    trainer = t.trainer(CLASSIFY, tmp_path, "retro")
    trainer.compute_loss = OwnLoss().compute_loss
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    t.assert_follows(trainer, *t.plain_loop(CLASSIFY, "retro", mean_of_means))


def test_seq2seq_trainer_generates_with_the_averaged_weights(tmp_path):
    class Seq2Seq(LookBackMixin, tf.Seq2SeqTrainer):
        _get_train_sampler = t.InOrder._get_train_sampler

    task = TASKS["seq2seq"]._replace(columns=t.text(t.WORD_LABELS))
    settings = {"kind": tf.Seq2SeqTrainingArguments, "predict_with_generate": True}
    trainer = t.trainer(task, tmp_path, "distill", settings, Seq2Seq, averaged=True)
    trainer.train()
    terms = expected(task, "distill", tmp_path)[2]
    torch.testing.assert_close(t.logged(trainer, "term"), terms, atol=2e-6, rtol=2e-3)
    generated = trainer.predict(task.rows()[:2], max_length=3).predictions[:, :3]
    assert generated.tolist() == trainer.model.generate(t.TOKENS[:2], max_length=3).tolist()


def test_another_head_is_refused_until_read_head_is_overridden(tmp_path):
    class ForAnswers(t.InOrder):
        def read_head(self, outputs, inputs):
            ends = torch.cat([inputs["start_positions"], inputs["end_positions"]])
            return Head(torch.cat([outputs.start_logits, outputs.end_logits]), ends)

    columns = {"input_ids": t.TOKENS, "start_positions": t.LABELS, "end_positions": t.LABELS + 2}
    task = t.Task(partial(t.bert, "QuestionAnswering", num_labels=2), columns)
    with pytest.raises(TypeError, match=r"BertForQuestionAnswering .* read_head"):
        t.trainer(task, tmp_path, "distill").train()
    trainer = t.trainer(task, tmp_path, "retro", base=ForAnswers)
    trainer.train()

    model = task.model()
    opt = h.wrap("retro", model, torch.optim.SGD(model.parameters(), lr=0.03))
    for step in range(t.STEPS):
        batch = task.batch(torch.cat(t.batches(step)))
        target = trainer.read_head(model(**batch), batch).target
        opt.step(
            lambda net: trainer.read_head(net(**batch), batch).output,
            target=target,
            criterion=F.cross_entropy,
        )
    h.assert_same(trainer.model, model, 2e-5)

    t.trainer(task, tmp_path, averaged=True).train()  # An average alone reads no head.


def test_a_loss_function_with_float_labels_must_state_the_activation(tmp_path):
    def binary(outputs, labels, num_items_in_batch):
        return F.binary_cross_entropy_with_logits(outputs.logits[:, 0], labels)

    task = TASKS["regression"]._replace(columns=t.text((t.LABELS > 0).float()))
    with pytest.raises(ValueError, match="activation="):
        t.trainer(task, tmp_path, "distill", compute_loss_func=binary).train()
    wrap = t.wrap("retro", activation="sigmoid")
    trainer = t.trainer(task, tmp_path, wrap=wrap, compute_loss_func=binary)
    trainer.train()
    summed = partial(F.binary_cross_entropy_with_logits, reduction="sum")
    task = task._replace(activation="sigmoid")
    t.assert_follows(trainer, *t.plain_loop(task, "retro", lambda *_: 1 / 4, task_loss=summed))


def test_a_first_batch_without_labels_postpones_the_measurement(tmp_path):
    labels = t.WORD_LABELS.clone()
    labels[:4] = labels[:, 0] = -100
    task = TASKS["causal"]._replace(columns=t.text(labels))
    trainer = t.trainer(task, tmp_path, "retro")
    trainer.train()

    def over_the_steps_labels(step, *_):
        return 1 / (labels[torch.cat(t.batches(step))] != -100).sum()

    t.assert_follows(trainer, *t.plain_loop(task, "retro", over_the_steps_labels))


def test_nested_wrappers_each_add_their_term(tmp_path):
    def both(optimizer, model):
        return h.wrap("retro", model, h.wrap("distill", model, optimizer))

    sizes = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 8}
    trainer, model = t.trainer(CLASSIFY, tmp_path, settings=sizes, wrap=both), CLASSIFY.model()
    trainer.train()
    opt = both(torch.optim.SGD(model.parameters(), lr=0.03), model)
    for step in range(t.STEPS):
        x, y = CLASSIFY.batch(torch.cat(t.batches(step))).values()
        opt.step(lambda net: net(x).logits, target=y, criterion=F.cross_entropy)
    h.assert_same(trainer.model, model, 2e-5)


@pytest.mark.parametrize("settings", [{}, {"bf16": True}, {"gradient_checkpointing": True}])
def test_before_the_term_is_on_training_is_the_plain_trainers_bit_for_bit(settings, tmp_path):
    """With shuffling, dropout and the Trainer's own groups for weight decay."""
    task = CLASSIFY._replace(build=partial(t.classifier, dropout=0.3))
    settings = settings | {"optim": "adamw_torch", "weight_decay": 0.5, "max_grad_norm": 1.0}
    plain = tf.Trainer(task.model(), t.arguments(tmp_path, **settings), train_dataset=task.rows())
    plain.train()
    wrap = partial(DistillWrapper, warmup=t.STEPS)
    ours = t.trainer(task, tmp_path, None, settings, t.LookBackTrainer, wrap=wrap, audit=True)
    ours.train()
    h.assert_same(ours.model, plain.model, 0)
    assert torch.equal(t.logged(ours, "loss"), t.logged(plain, "loss"))
    assert [group["weight_decay"] for group in ours.wrapper.param_groups] == [0.5, 0.0]

    ours.args.max_steps = 2
    ours.train()  # The same wrapper goes on, now with its term.
    assert ours.wrapper.steps == t.STEPS + 2
    assert (t.logged(ours, "term") > 0).all()
