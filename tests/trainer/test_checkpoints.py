"""The audit and the averaged weights, through evaluation, checkpoints and resuming."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as tf
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from retroopt import DistillWrapper, LabelAudit, WeightAverage
from retroopt.transformers import LookBackTrainer
from tests import helpers as h
from tests.trainer import tasks as t
from tests.trainer.tasks import CLASSIFY, TASKS

pytestmark = pytest.mark.filterwarnings("ignore")
EVERY_TWO = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}


def evaluated(task, folder, kind, settings=(), **options):
    settings = EVERY_TWO | dict(settings)
    return t.trainer(task, folder, kind, settings, eval_dataset=task.rows()[:8], **options)


def loss_of(task, model):
    return pytest.approx(model.eval()(**task.batch(torch.arange(8))).loss.item(), abs=1e-5)


@pytest.mark.parametrize("kind", [None, "distill", "retro", "class-memory"])
def test_the_average_is_evaluated_and_saved_and_training_is_untouched(kind, tmp_path):
    def with_average(optimizer, model):
        inner = t.wrap(kind)(optimizer, model) if kind else optimizer
        return inner if kind == "distill" else WeightAverage(inner, model)

    live = t.trainer(CLASSIFY, tmp_path, wrap=with_average)
    live.train()
    average = CLASSIFY.model()
    average.load_state_dict(live.wrapper.past_state_dict())
    assert not torch.equal(average.classifier.weight, live.model.classifier.weight)

    trainer = evaluated(CLASSIFY, tmp_path, kind, averaged=True)
    trainer.train()
    assert torch.equal(t.logged(trainer, "loss"), t.logged(live, "loss"))
    assert t.logged(trainer, "eval_loss")[-1].item() == loss_of(CLASSIFY, average)
    trainer.save_model(tmp_path / "final")
    saved = [type(average).from_pretrained(tmp_path / name) for name in ("final", "checkpoint-6")]
    resumed = evaluated(CLASSIFY, tmp_path, kind, averaged=True)
    resumed.train(str(tmp_path / "checkpoint-4"))
    for model in (trainer.model, resumed.model, *saved):
        h.assert_same(model, average, 0)


def test_an_average_inside_a_memory_is_the_one_that_is_used(tmp_path):
    def both(optimizer, model):
        average = DistillWrapper(optimizer, model, weight=0, decay=0.5)
        return DistillWrapper(average, model, memory="classes")

    (live := t.trainer(CLASSIFY, tmp_path, wrap=both)).train()
    for checkpoint in (None, str(tmp_path / "checkpoint-4")):
        trainer = evaluated(CLASSIFY, tmp_path, None, wrap=both, averaged=True)
        trainer.train(checkpoint)
        torch.testing.assert_close(trainer.model.state_dict(), live.wrapper.base.past_state_dict())


def test_a_resume_with_other_arguments_is_refused(tmp_path):
    evaluated(CLASSIFY, tmp_path, "class-memory", {"max_steps": 2}, averaged=True).train()
    for kind, averaged in ((None, False), (None, True), ("class-memory", False)):
        trainer = t.trainer(CLASSIFY, tmp_path, kind, averaged=averaged)
        with pytest.raises(ValueError, match="another wrap= or averaged="):
            trainer.train(True)
        assert not trainer.optimizer.state
        assert "retroopt" not in trainer.optimizer.param_groups[0]


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("name", ["single-label", "images"])
def test_load_best_model_at_end(name, averaged, tmp_path):
    scores, task = iter([1, 3, 2, 0]), TASKS[name]
    settings = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    options = {"averaged": averaged, "compute_metrics": lambda _: {"score": next(scores)}}
    trainer = evaluated(task, tmp_path, "distill", settings | {"save_total_limit": 1}, **options)
    trainer.train()
    best = t.logged(trainer, "eval_loss")[1].item()
    assert best == loss_of(task, trainer.model)
    assert best == loss_of(task, type(trainer.model).from_pretrained(tmp_path / "checkpoint-4"))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(best)


@pytest.mark.parametrize(
    "adapter",
    [
        LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, r=2),
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["lora", "prompt"],
)
def test_adapters_get_the_term_and_resume_exactly(adapter, tmp_path):
    task = TASKS["causal"]._replace(build=lambda: get_peft_model(t.gpt(), adapter))
    options = {"averaged": True, "wrap": t.wrap("retro", warmup=0, kappa=0)}
    whole, resumed = (evaluated(task, tmp_path, None, **options) for _ in range(2))
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-4"))
    h.assert_same(resumed.model, whole.model, 0)
    saved = torch.load(tmp_path / "checkpoint-4" / "retroopt.pt")["live_weights"]
    assert saved.keys() == {name for name, p in whole.model.named_parameters() if p.requires_grad}

    # With kappa=0 the term is 0.1 * (2 - 2 p) at each label that the loss counts.
    batch = task.batch(torch.arange(8))
    logits = task.model()(**batch).logits[:, :-1][:, -t.LENGTH :]
    labels = batch["labels"][:, -logits.shape[1] :]
    p = logits.softmax(-1)[labels != -100].gather(1, labels[labels != -100][:, None])
    share = t.logged(whole, "term")[0] / t.logged(whole, "loss")[0]
    torch.testing.assert_close(share, (0.2 - 0.2 * p).sum() / -p.log().sum(), rtol=1e-3, atol=0)


def test_evaluating_the_average_leaves_a_schedule_free_optimizer_on_course(tmp_path):
    settings = {"optim": "schedule_free_sgd"}
    plain = evaluated(CLASSIFY, tmp_path, None, settings)
    averaged = evaluated(CLASSIFY, tmp_path, None, settings, averaged=True)
    plain.train(), averaged.train()
    torch.testing.assert_close(t.logged(averaged, "loss"), t.logged(plain, "loss"))


def test_the_audit_is_that_of_a_plain_loop(tmp_path):
    names = {0: "card", 1: "cash", 2: "loan"}
    task = CLASSIFY._replace(build=partial(t.classifier, id2label=names))
    trainer = t.trainer(task, tmp_path, settings={"learning_rate": 0.0}, audit=True)
    trainer.train()
    audit = LabelAudit(t.SAMPLES)
    for index in (index for step in range(t.STEPS) for index in t.batches(step)):
        audit.update(trainer.model(t.TOKENS[index]).logits, t.LABELS[index], index)
    torch.testing.assert_close(trainer.audit.compute().score, audit.compute().score)
    assert trainer.audit.class_names == ("card", "cash", "loan")


def test_each_model_init_gets_a_new_wrapper_and_audit(tmp_path):
    options = {"train_dataset": CLASSIFY.rows(), "wrap": t.wrap("class-memory"), "audit": True}
    trainer = LookBackTrainer(model_init=CLASSIFY.model, args=t.arguments(tmp_path), **options)
    trainer.train()
    first = trainer.model
    trainer.train()
    h.assert_same(trainer.model, first, 0)
    assert (trainer.wrapper.steps, trainer.audit.compute().visits.max()) == (t.STEPS, 2)


def test_resuming_warns_of_what_a_checkpoint_lacks(tmp_path):
    evaluated(CLASSIFY, tmp_path, "distill", {"save_only_model": True, "max_steps": 2}).train()
    with pytest.warns(UserWarning, match="the audit"), pytest.warns(UserWarning, match="the past"):
        t.trainer(CLASSIFY, tmp_path, "distill", audit=True).train(True)


def test_format_1_loads_and_a_later_one_is_refused(tmp_path):
    """The file is from step 4 of a run with averaged=True. The audit has a format of its own."""
    evaluated(CLASSIFY, tmp_path, None, {"max_steps": 2}, averaged=True).train()
    file = tmp_path / "checkpoint-2" / "retroopt.pt"
    shutil.copy(Path(__file__).parent / "states" / "format-1.pt", file)
    saved, seen = torch.load(file), {}

    class AtStart(tf.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            seen["weight"] = model.classifier.weight.detach().clone()

    t.trainer(CLASSIFY, tmp_path, averaged=True, callbacks=[AtStart]).train(True)
    assert torch.equal(seen["weight"], saved["live_weights"]["classifier.weight"])
    torch.save(saved | {"format": 2}, file)
    with pytest.raises(ValueError, match="Upgrade retroopt"):
        t.trainer(CLASSIFY, tmp_path, averaged=True).train(True)
