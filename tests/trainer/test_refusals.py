"""What the trainer cannot do right, it refuses with a remedy."""

from functools import partial

import pytest
import torch

from tests import helpers as h
from tests.trainer import tasks as t
from tests.trainer.tasks import CLASSIFY, TASKS

pytestmark = pytest.mark.filterwarnings("ignore")


class OwnOptimizer(t.InOrder):
    def create_optimizer(self):
        self.optimizer = torch.optim.SGD(self.model.parameters())
        return self.optimizer


class ReturnsTuple(t.InOrder):
    def read_head(self, outputs, inputs):
        return outputs.logits, inputs["labels"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tokens", {"kind": "distill-memory"}, "one prediction for each sample"),
        ("regression", {"kind": "class-memory"}, "one class out of many"),
        ("tokens", {"audit": True}, "one class number for each sample"),
        ("multi-label", {"audit": True}, "one class number for each sample"),
        ("single-label", {"audit": "yes"}, "audit must be"),
        ("single-label", {"averaged": 0.99}, "averaged must be"),
        ("single-label", {"wrap": "classes"}, "function of"),
        ("single-label", {"wrap": lambda optimizer, model: optimizer}, "wrap returned SGD"),
        ("single-label", {"kind": "distill", "base": OwnOptimizer}, "not wrapped"),
        ("single-label", {"kind": "distill", "base": ReturnsTuple}, "must return a Head"),
        ("single-label", {"kind": "distill", "settings": {"optim": "lomo"}}, "LOMO"),
    ],
)
def test_refusals(name, options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        t.trainer(TASKS[name], tmp_path, **options).train()


def test_outputs_without_names_are_refused(tmp_path):
    task = CLASSIFY._replace(build=partial(t.classifier, return_dict=False))
    with pytest.raises(TypeError, match=r"return_dict=False.*read_head"):
        t.trainer(task, tmp_path, "class-memory").train()


def test_a_wrapper_passed_as_the_optimizer_is_used_and_not_wrapped_again(tmp_path):
    model = CLASSIFY.model()
    wrapper = h.wrap("retro", model, torch.optim.SGD(model.parameters(), lr=0.03))
    build = partial(t.InOrder, model, t.arguments(tmp_path), train_dataset=CLASSIFY.rows())
    with pytest.raises(ValueError, match="wrapped already"):
        build(optimizers=(wrapper, None), wrap=t.wrap("retro"))
    build(optimizers=(wrapper, None)).train()
    wrapped = t.trainer(CLASSIFY, tmp_path, "retro")
    wrapped.train()
    h.assert_same(model, wrapped.model, 0)
