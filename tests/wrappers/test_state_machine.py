"""Any order of events in a training run keeps agreeing with the literal reference."""

import gc

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests import helpers as h
from tests.wrappers.test_checkpoints import through_a_file

batches = st.sampled_from(range(12))
BATCHES = h.make_batches(12)


def stateless(parameters):
    return torch.optim.SGD(parameters, lr=0.1)  # torch would not cast a momentum with the model.


class Training(RuleBasedStateMachine):
    @initialize(kind=st.sampled_from(list(h.KINDS)), warmup=st.integers(0, 3))
    def start(self, kind, warmup):
        self.kind, self.dtype, self.tolerance = kind, torch.float64, 1e-10
        # The squared norm has no kinks, at which single precision could take the other side.
        self.changes = {"warmup": warmup} | ({"norm": "l2"} if "retro" in kind else {})
        self.model = h.make_model()
        self.model[0].requires_grad_(False)
        self.literal = h.reference(kind, self.model, stateless, **self.changes)
        self.opt = self.new_wrapper()

    def new_wrapper(self):
        layers = [layer for layer in (self.model[-1], self.model[0]) if layer.weight.requires_grad]
        optimizer = stateless([{"params": layer.parameters()} for layer in layers])
        return h.wrap(self.kind, self.model, optimizer, **self.changes)

    def batch(self, number):
        index, x, y = BATCHES[number]
        return index, x.to(self.dtype), y

    @rule(number=batches, form=st.sampled_from([h.own_loop, h.whole_step]))
    def step(self, number, form):
        form(self.opt, self.model, self.batch(number))
        self.literal.train_on(self.batch(number))

    @rule(numbers=st.lists(batches, min_size=2, max_size=3))
    def accumulate(self, numbers):
        self.model.zero_grad()
        for number in numbers:
            (h.total_loss(self.opt, self.model, self.batch(number)) / len(numbers)).backward()
        self.opt.step()
        self.literal.train_on(*map(self.batch, numbers))

    @rule(number=batches)
    def skip_on_overflow(self, number):
        scaler = torch.amp.GradScaler("cpu")
        self.opt.zero_grad()
        scaler.scale(h.total_loss(self.opt, self.model, self.batch(number)) * torch.inf).backward()
        scaler.step(self.opt)

    @rule(number=batches, mode=st.sampled_from([torch.no_grad, torch.inference_mode]))
    def validate(self, number, mode):
        index, x, y = self.batch(number)
        with mode():
            ours = h.total_loss(self.opt, self.model, (index, x, y))
        with torch.no_grad():
            output = self.literal.model(x)
            term = self.literal.term(output, y, lambda net: net(x), index)
        assert abs(ours - F.cross_entropy(output, y) - term) < self.tolerance

    @rule()
    def save_and_load(self):
        state, self.opt = through_a_file(self.opt.state_dict()), self.new_wrapper()
        self.opt.load_state_dict(state)

    @precondition(lambda self: not self.model[0].weight.requires_grad)
    @rule()
    def add_a_group(self):
        self.opt.add_param_group({"params": self.model[0].requires_grad_().parameters()})
        self.literal.model.requires_grad_()

    @rule()
    def change_dtype(self):
        self.dtype = torch.float32 if self.dtype is torch.float64 else torch.float64
        self.tolerance = 1e-5
        for model in filter(None, (self.model, self.literal.model, self.literal.past)):
            model.to(self.dtype)

    @rule(number=batches, where=st.sampled_from(["live pass", "past pass", "after backward"]))
    def raise_inside_the_closure(self, number, where):
        index, x, y = self.batch(number)
        has_past_pass = self.opt.active and not self.opt.memory

        def forward(net):
            output = net(x)
            return output if where == "past pass" and has_past_pass and net.training else 1 / 0

        def backward():
            h.total_loss(self.opt, self.model, (index, x, y)).backward()
            return 1 / 0

        whole = {"target": y, "criterion": F.cross_entropy, "index": index}
        closure, options = (backward, {}) if where == "after backward" else (forward, whole)
        with pytest.raises(ZeroDivisionError):
            self.opt.step(closure, **options)

    @invariant()
    def agrees(self):
        assert self.opt.steps == self.literal.step_number - 1
        h.assert_same(self.model, self.literal.model, self.tolerance)


TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=60, stateful_step_count=25)


@h.each_kind
@h.each_form
def test_steps_leave_no_objects_behind(kind, form):
    def objects_after(steps):
        for number in range(steps):
            form(opt, model, BATCHES[number % 12])
        gc.collect()
        return len(gc.get_objects())

    model = h.make_model(batch_norm=True)
    opt = h.wrap(kind, model)
    assert objects_after(24) + 50 > objects_after(240)
