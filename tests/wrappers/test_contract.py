"""The wrappers as ``torch.optim.Optimizer``s."""

import copy
import pickle
import warnings
from collections import Counter
from functools import partial

import pytest
import schedulefree
import torch
import torch.nn.functional as F
from pytorch_optimizer import SAM, Lookahead
from torch.optim import lr_scheduler as lrs
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.optim.swa_utils import SWALR

from retroopt import WeightAverage
from tests import helpers as h
from tests.reference import Reference

SCHEDULERS = {
    "LambdaLR": partial(lrs.LambdaLR, lr_lambda=lambda step: step / 5),  # It starts at zero.
    "MultiplicativeLR": partial(lrs.MultiplicativeLR, lr_lambda=lambda _: 0.9),
    "StepLR": partial(lrs.StepLR, step_size=2),
    "MultiStepLR": partial(lrs.MultiStepLR, milestones=[2, 4]),
    "ConstantLR": lrs.ConstantLR,
    "LinearLR": lrs.LinearLR,
    "ExponentialLR": partial(lrs.ExponentialLR, gamma=0.8),
    "PolynomialLR": lrs.PolynomialLR,  # It ends at zero.
    "CosineAnnealingLR": partial(lrs.CosineAnnealingLR, T_max=8),
    "CosineAnnealingWarmRestarts": partial(lrs.CosineAnnealingWarmRestarts, T_0=3),
    "CyclicLR": partial(lrs.CyclicLR, base_lr=0.01, max_lr=0.2, step_size_up=2),
    "OneCycleLR": partial(lrs.OneCycleLR, max_lr=0.2, total_steps=9),
    "ReduceLROnPlateau": partial(lrs.ReduceLROnPlateau, patience=1),
    "SequentialLR": lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), lrs.StepLR(o, 2)], [3]),
    "ChainedScheduler": lambda o: lrs.ChainedScheduler([lrs.LinearLR(o), lrs.StepLR(o, 2)]),
    "SWALR": partial(SWALR, swa_lr=0.01),
}


def test_no_scheduler_is_left_out():
    assert set(lrs.__all__) - set(SCHEDULERS) == {"LRScheduler"}


@h.each_kind
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(kind, name):
    model = h.make_model()
    opt, literal = h.wrap(kind, model), h.reference(kind, model)
    schedulers = [SCHEDULERS[name](optimizer) for optimizer in (opt, literal.optimizer)]
    for batch in h.make_batches(8):
        h.own_loop(opt, model, batch)
        literal.train_on(batch)
        opt.load_state_dict(opt.state_dict())  # This replaces the list of groups.
        with warnings.catch_warnings(action="error"):
            for scheduler in schedulers:
                scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
    h.assert_same(model, literal.model)
    assert opt.param_groups is opt.base.param_groups
    assert opt.state is opt.base.state
    assert opt.defaults is opt.base.defaults


@h.each_kind
def test_parameter_groups_and_the_optimizers_own_state(kind):
    def grouped(parameters):
        first, *rest = parameters
        return torch.optim.Adam([{"params": [first], "lr": 0.1}, {"params": rest}])

    model, batches = h.make_model(), h.make_batches(6)
    opt, literal = (
        h.wrap(kind, model, grouped(model.parameters())),
        h.reference(kind, model, grouped),
    )
    h.assert_same(h.train(opt, model, batches), h.train_reference(literal, batches))
    torch.testing.assert_close(opt.state_dict()["state"], literal.optimizer.state_dict()["state"])


@h.each_form
def test_every_hook_fires_once(form):
    model, fired = h.make_model(), Counter()
    opt = h.wrap("retro", model)
    events = [
        f"{e}_{m}" for e in ("step", "state_dict", "load_state_dict") for m in ("pre", "post")
    ]
    for event in events:
        getattr(opt, f"register_{event}_hook")(lambda o, *_, e=event: fired.update([(e, o)]))
    opt.base.register_step_pre_hook(lambda *_: fired.update(["base"]))
    with register_optimizer_step_post_hook(lambda *_: fired.update(["global"])):
        h.train(opt, model, h.make_batches(1), form)
    opt.load_state_dict(opt.state_dict())
    assert fired == Counter([*((event, opt) for event in events), "base", "global"])


@h.each_kind
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_train_on_by_themselves(kind, clone):
    model, batches = h.make_model(batch_norm=True), h.make_batches(8)
    opt, literal = h.wrap(kind, model), h.reference(kind, model)
    lrs.StepLR(opt, 100)  # It patches opt.step.
    h.train(opt, model, batches[:4])
    model_copy, opt_copy = clone((model, opt))
    h.train_reference(literal, batches)
    h.assert_same(h.train(opt_copy, model_copy, batches[4:]), literal.model)
    h.assert_same(h.train(opt, model, batches[4:]), literal.model)


@h.each_kind
@pytest.mark.parametrize("whole", [False, True])
def test_lbfgs_sees_the_term_and_the_clock_ticks_once(kind, whole):
    make = partial(torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    model = h.make_model()
    opt, literal = h.wrap(kind, model, make(model.parameters())), h.reference(kind, model, make)
    evaluations = []

    def ours():
        opt.zero_grad()
        loss = h.total_loss(opt, model, batch)
        loss.backward()
        return loss

    def theirs():
        index, x, y = batch
        literal.optimizer.zero_grad()
        output = literal.model(x)
        loss = F.cross_entropy(output, y) + frozen.term(output, y, lambda net: net(x), index)
        loss.backward()
        evaluations.append(loss)
        return loss

    for batch in h.make_batches(5):
        h.whole_step(opt, model, batch) if whole else opt.step(ours)
        frozen = copy.deepcopy(literal)  # The past as it stands before this step.
        literal.term(literal.model(batch[1]), batch[2], lambda net, b=batch: net(b[1]), batch[0])
        literal.step(theirs)
    h.assert_same(model, literal.model, 1e-7)
    assert len(evaluations) > 3 * opt.steps == 15


@h.each_kind
@h.each_form
def test_a_schedule_free_optimizer_gets_its_modes(kind, form):
    make, model, batches = schedulefree.AdamWScheduleFree, h.make_model(), h.make_batches(6)
    opt, literal = h.wrap(kind, model, make(model.parameters())), h.reference(kind, model, make)
    opt.train(), literal.optimizer.train()
    h.train(opt, model, batches, form), h.train_reference(literal, batches)
    opt.eval(), literal.optimizer.eval()
    h.assert_same(model, literal.model)


class TakesNoClosure(torch.optim.SGD):
    def step(self):
        super().step()

    def zero_grad(self):
        super().zero_grad()


class IgnoresItsClosure(torch.optim.SGD):
    def step(self, closure=None):
        super().step()


@h.each_kind
@h.each_form
@pytest.mark.parametrize("make", [TakesNoClosure, IgnoresItsClosure])
def test_hand_written_optimizers(kind, form, make):
    model, batches = h.make_model(batch_norm=True), h.make_batches(6)
    opt = h.wrap(kind, model, make(model.parameters(), lr=0.1, momentum=0.5))
    literal = h.reference(kind, model)
    h.assert_same(h.train(opt, model, batches, form), h.train_reference(literal, batches))


@h.each_kind
def test_sam_gets_both_of_its_gradients(kind):
    make, model = partial(SAM, base_optimizer=torch.optim.SGD, lr=0.1), h.make_model()
    opt, literal = h.wrap(kind, model, make(model.parameters())), h.reference(kind, model, make)
    for index, x, y in h.make_batches(6):
        h.whole_step(opt, model, (index, x, y))
        frozen = copy.deepcopy(literal)

        def backward(source):
            literal.model.zero_grad()
            output = literal.model(x)
            (F.cross_entropy(output, y) + source.term(output, y, lambda n: n(x), index)).backward()

        backward(literal)
        literal.step(partial(backward, frozen))
    h.assert_same(model, literal.model)


@h.each_kind
def test_an_average_around_sam_and_a_term_changes_nothing(kind):
    alone, averaged = h.make_model(), h.make_model()
    for model in (alone, averaged):
        opt = h.wrap(kind, model, SAM(model.parameters(), torch.optim.SGD, lr=0.1))
        opt = WeightAverage(opt, model) if model is averaged else opt
        for batch in h.make_batches(6):
            h.whole_step(opt, model, batch)
    h.assert_same(averaged, alone, 0)


@h.each_kind
@pytest.mark.parametrize("ours_is", ["outside", "inside"])
def test_with_lookahead(kind, ours_is):
    def build(model):
        if ours_is == "outside":
            opt = h.wrap(kind, model, Lookahead(h.sgd(model.parameters()), k=2))
            return opt, opt
        opt = h.wrap(kind, model)
        return opt, Lookahead(opt, k=2)

    model = h.make_model()
    literal = h.reference(kind, model, lambda parameters: Lookahead(h.sgd(parameters), k=2))
    opt, outermost = build(model)
    for step, batch in enumerate(h.make_batches(8)):
        if step == 4:
            state = copy.deepcopy(outermost.state_dict())
            opt, outermost = build(model)
            outermost.load_state_dict(state)
        outermost.zero_grad()
        h.total_loss(opt, model, batch).backward()
        outermost.step()
        literal.train_on(batch)
    h.assert_same(model, literal.model)


@pytest.mark.parametrize("whole", [False, True])
def test_one_of_ours_inside_the_other(whole):
    model = h.make_model()
    inner = h.reference("distill-memory", model)
    outer = Reference(inner, inner.model, "retro", **h.KINDS["retro"][1])
    opt = h.wrap("retro", model, h.wrap("distill-memory", model))
    for step, (index, x, y) in enumerate(h.make_batches(8)):
        if step == 4:
            state, opt = opt.state_dict(), h.wrap("retro", model, h.wrap("distill-memory", model))
            opt.load_state_dict(state)

        def forward(net, x=x):
            return net(x)

        if whole:
            opt.step(forward, target=y, criterion=F.cross_entropy, index=index)
        else:
            opt.zero_grad()
            (
                h.total_loss(opt, model, (index, x, y)) + opt.base.loss(model(x), y, index=index)
            ).backward()
            opt.step()
        inner.model.zero_grad()
        output = inner.model(x)
        terms = sum(literal.term(output, y, forward, index) for literal in (outer, inner))
        (F.cross_entropy(output, y) + terms).backward()
        outer.step()
    h.assert_same(model, inner.model)


@h.each_kind
@pytest.mark.parametrize("wrapped_steps", ["first", "last"])
def test_two_optimizers_on_one_model(kind, wrapped_steps):
    model, batches = h.make_model(), h.make_batches(8)
    literal = h.reference(kind, model)
    opt, other = h.wrap(kind, model, h.sgd(model[0].parameters())), h.sgd(model[-1].parameters())
    for batch in batches:
        model.zero_grad()
        h.total_loss(opt, model, batch).backward()
        for optimizer in (opt, other) if wrapped_steps == "first" else (other, opt):
            optimizer.step()
    h.assert_same(model, h.train_reference(literal, batches))
