"""The term counts and weighs positions as the task loss does."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retroopt import DistillWrapper, RetroWrapper, distillation_loss, retrospective_loss
from tests import helpers as h
from tests import reference

WEIGHT = torch.tensor([0.2, 1.0, 5.0]).double()
X = torch.randn(12, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Y = torch.arange(12) % 3


def aged(wrapper=RetroWrapper, model=None, **settings):
    """(model, wrapper, the past output on X), where the weights have moved since the snapshot."""
    model = model or h.make_model()
    opt = wrapper(torch.optim.SGD(model.parameters(), lr=0), model, **settings)
    opt.snapshot()
    past = model(X).detach()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return model, opt, past


def forward(net):
    return net(X)


def gradients(model, loss=None):
    if loss is not None:
        model.zero_grad()
        loss.backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


def in_each_form(opt, model, target, criterion):
    """The term's value, from the whole step and from loss()."""
    opt.loss(model(X), target, forward, criterion=criterion)
    own = opt.last_term
    opt.step(forward, target=target, criterion=criterion)
    torch.testing.assert_close(opt.last_term, own)
    return own


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("spelling", ["module", "partial", "lambda", "log-likelihood"])
def test_class_weights_ignore_index_and_reduction(spelling, reduction):
    options = {"weight": WEIGHT, "ignore_index": 1, "reduction": reduction}
    criterion = {
        "module": nn.CrossEntropyLoss(**options),
        "partial": partial(F.cross_entropy, **options),
        "lambda": lambda out, y: F.cross_entropy(out, y, **options),
        "log-likelihood": lambda out, y: F.nll_loss(out.log_softmax(1), y, **options),
    }[spelling]
    model, opt, past = aged()
    weights = WEIGHT[Y] * (Y != 1)
    total = 0.1 * (reference.retrospective(model(X), past, Y) * weights).sum()
    expected = total / weights.sum() if reduction == "mean" else total
    torch.testing.assert_close(in_each_form(opt, model, Y, criterion), expected.detach())


class Rescaled(nn.CrossEntropyLoss):
    def forward(self, output, target):
        return super().forward(output, target).sum() / len(target)


each_loss = partial(F.cross_entropy, reduction="none")


@pytest.mark.parametrize(
    ("criterion", "scale"),
    [
        (Rescaled(reduction="sum"), 1),
        (Rescaled(reduction="none"), 1),
        (lambda out, y: each_loss(out, y).mean() + out.square().sum(), 1),
        (lambda out, y: F.cross_entropy(out, y, reduction="sum").div_(12), 1),
        (lambda out, y: each_loss(out, y).mul_(1 / 12).sum(), 1),
        (lambda out, y: F.cross_entropy(out, y, reduction="sum").add_(out.mean()), 12),
        (lambda out, y: each_loss(out, y).sum(), 12),
        (lambda out, y: out.mean() + F.cross_entropy(out, y, reduction="sum"), 12),
    ],
)
def test_a_loss_is_a_sum_only_if_nothing_divides_it(criterion, scale):
    model, opt, past = aged()
    expected = 0.1 * scale * reference.retrospective(model(X), past, Y).mean()
    torch.testing.assert_close(in_each_form(opt, model, Y, criterion), expected)


def test_the_ignore_index_of_a_loss_written_by_hand():
    class ByHand:
        ignore_index = 255

        def __call__(self, output, target):
            return -output.log_softmax(1)[target != 255, target[target != 255]].mean()

    model, opt, past = aged()
    expected = 0.1 * reference.retrospective(model(X), past, Y)[Y > 0].mean()
    torch.testing.assert_close(in_each_form(opt, model, Y.where(Y > 0, 255), ByHand()), expected)


def test_a_loss_that_keeps_counts_does_not_count_the_terms_look_at_it():
    class Counting(nn.CrossEntropyLoss):
        def forward(self, output, target):
            self.weight += target.bincount()
            return super().forward(output, target)

    (model, opt, _), criterion = aged(), Counting(torch.ones(3).double())
    opt.loss(model(X), Y, forward, criterion=criterion)
    assert criterion.weight.tolist() == [1, 1, 1]


def test_a_backward_pass_that_fails_leaves_no_graph_behind():
    model, opt, _ = aged()
    hidden = model[:-1](X)
    logits, alive = model[-1](hidden), weakref.ref(hidden.untyped_storage())
    logits.register_hook(lambda _: 1 / 0)
    output = logits.view(2, 6, 3).flatten(0, 1)
    with pytest.raises(ZeroDivisionError):
        (F.cross_entropy(output, Y) + opt.loss(output, Y, forward)).backward()
    del hidden, logits, output
    model(X).sum().backward()  # The engine holds on to a failed pass until the next.
    gc.collect()
    assert alive() is None


def test_an_unreduced_criterion_gives_an_unreduced_term():
    model, opt, past = aged()
    term = opt.loss(model(X), Y, forward, criterion=nn.CrossEntropyLoss(WEIGHT, reduction="none"))
    torch.testing.assert_close(term, 0.1 * WEIGHT[Y] * reference.retrospective(model(X), past, Y))


def test_a_mean_taken_by_hand_divides_by_the_positions_and_not_by_their_weights():
    model, opt, past = aged()
    term = in_each_form(opt, model, Y, lambda out, y: each_loss(out, y, WEIGHT).mean())
    each = 0.1 * WEIGHT[Y] * reference.retrospective(model(X), past, Y)
    torch.testing.assert_close(term, each.mean())


def test_class_weights_on_soft_labels():
    (model, opt, past), soft = aged(activation="softmax"), torch.randn(12, 3).double().softmax(1)
    each = 0.1 * retrospective_loss(model(X), past, soft, activation="softmax", reduction="none")
    term = in_each_form(opt, model, soft, nn.CrossEntropyLoss(WEIGHT))
    torch.testing.assert_close(term, (each * (soft @ WEIGHT)).mean())


def test_pos_weight_and_element_weights():
    (model, opt, past), labels = aged(activation="sigmoid"), torch.eye(3).double()[Y]
    each = 0.1 * retrospective_loss(
        model(X), past, labels, norm="l2", activation="sigmoid", reduction="none"
    )
    criterion = nn.BCEWithLogitsLoss(WEIGHT.flip(0), pos_weight=WEIGHT)
    expected = (each * WEIGHT.flip(0) * WEIGHT.where(labels == 1, 1)).mean()
    torch.testing.assert_close(in_each_form(opt, model, labels, criterion), expected)
    flat = nn.BCEWithLogitsLoss(pos_weight=WEIGHT[2])
    term = in_each_form(opt, model, labels, lambda o, y: flat(o.view(-1), y.view(-1)))
    torch.testing.assert_close(term, (each * (1 + 4 * labels)).mean())
    transposed = partial(F.binary_cross_entropy_with_logits, weight=WEIGHT[:, None])
    with pytest.raises(ValueError, match="cannot match"):
        opt.loss(model(X), labels, forward, criterion=lambda o, y: transposed(o.T, y.T))


def test_class_weights_keep_a_rare_classs_recall():
    y = (torch.arange(4000) % 33 == 0).long()
    x, recalls = torch.randn(4000, 4) + 0.7 * y[:, None], []
    criterion = nn.CrossEntropyLoss(1 / y.bincount())
    for weight in (0, 0.1):
        torch.manual_seed(0)
        model = nn.Linear(4, 2)
        opt = RetroWrapper(torch.optim.SGD(model.parameters(), 0.3), model, weight=weight)
        for _ in range(150):
            opt.step(lambda net: net(x), target=y, criterion=criterion)
        recalls.append(model(x[y == 1]).argmax(1).float().mean().item())
    assert recalls[0] > 0.7
    assert recalls[1] == pytest.approx(recalls[0], abs=0.03)


@pytest.mark.parametrize("wrapper", [RetroWrapper, DistillWrapper])
@pytest.mark.parametrize(
    "how", ["own loop", "another view", "a copy", "indexed", "by hand in step", "twice"]
)
def test_padding_that_only_the_task_loss_knows_of_gets_no_gradient(wrapper, how):
    model, opt, _ = aged(wrapper)
    output, kept, terms = model(X), Y != 0, 1 + (how == "twice")
    stated = terms * opt.loss(output, Y, forward, ignore_index=0)
    expected = gradients(model, F.cross_entropy(output, Y, ignore_index=0) + stated)

    output = model(X)
    if how == "by hand in step":
        opt.step(forward, target=Y, criterion=lambda o, y: -o.log_softmax(1)[kept, y[kept]].mean())
        return torch.testing.assert_close(gradients(model), expected)
    loss = F.cross_entropy(output[kept], Y[kept])
    if how == "another view":
        logits = output.view(2, 6, 3)
        loss = F.cross_entropy(logits.transpose(1, 2), Y.view(2, 6), ignore_index=0)
        output = logits.flatten(0, 1)
    elif how == "a copy":  # As when a language model's logits are shifted and flattened.
        logits = F.pad(output.view(2, 6, 3), (0, 0, 0, 1))
        loss = F.cross_entropy(logits[:, :-1].reshape(-1, 3), Y, ignore_index=0)
        output = logits[:, :-1].reshape(-1, 3)
    elif how != "indexed":
        loss = F.cross_entropy(output, Y, ignore_index=0)
    loss = loss + sum(opt.loss(output, Y, forward) for _ in range(terms))
    torch.testing.assert_close(gradients(model, loss), expected)


@pytest.mark.parametrize("missing", [torch.nan, -999.0, 0.0])
@pytest.mark.parametrize("whole", [False, True])
def test_regression_targets_that_are_masked_by_value(missing, whole):
    model, opt, past = aged(activation="identity")
    known = torch.rand(12, 3) < 0.6
    target = torch.randn(12, 3).double().where(known, missing)

    def criterion(output, target):
        return F.mse_loss(output[known], target[known])

    output = model(X)
    term = retrospective_loss(
        output[known], past[known], target[known], norm="l2", activation="identity"
    )
    expected = gradients(model, criterion(output, target) + 0.1 * term)
    if whole:
        opt.step(forward, target=target, criterion=criterion)
    else:
        gradients(model, criterion(output := model(X), target) + opt.loss(output, target, forward))
    torch.testing.assert_close(gradients(model), expected)


@pytest.mark.parametrize("penalty", [0, 1e-4])
def test_a_sentinel_does_not_ruin_small_batches(penalty):
    model, truth = nn.Linear(4, 1), torch.tensor([[1.0], [-1], [0.5], [0]])
    opt = RetroWrapper(torch.optim.SGD(model.parameters(), 0.03), model, activation="identity")
    for step, x in enumerate(torch.randn(200, 4, 4)):
        known = torch.rand(4, 1) < 0.5 if step else torch.eye(4, 1).bool()  # Some have none.
        output, target = model(x), (x @ truth).where(known, -999)
        loss = ((output - target) * known).square().mean() + penalty * output.square().mean()
        gradients(model, loss + opt.loss(output, target, lambda net, x=x: net(x)))
        opt.step()
    torch.testing.assert_close(model.weight.T, truth, atol=0.02, rtol=0)


def test_unlabelled_samples_keep_the_pull_toward_the_past():
    model, opt, past = aged(DistillWrapper)
    term = reference.distillation(output := model(X), past, tolerance=0.1).mean()
    expected = gradients(model, F.cross_entropy(output[:4], Y[:4]) + term)
    term = opt.loss(output := model(X), Y.where(torch.arange(12) < 4, 0), forward)
    actual = gradients(model, F.cross_entropy(output[:4], Y[:4]) + term)
    torch.testing.assert_close(actual, expected)


def test_a_regression_loss_that_forgives_small_errors_masks_nothing():
    (model, opt, past), target = aged(activation="identity"), torch.randn(12, 3).double()

    def criterion(output, target):
        return ((output - target).abs() - 0.5).relu().mean()

    term = retrospective_loss(output := model(X), past, target, norm="l2", activation="identity")
    expected = gradients(model, criterion(output, target) + 0.1 * term)
    opt.step(forward, target=target, criterion=criterion)
    torch.testing.assert_close(gradients(model), expected)


def test_batched_gradients_and_the_real_view_of_a_complex_output():
    def spectrum(net):
        return torch.view_as_real(torch.fft.fft(net(X)))

    model, opt, _ = aged(activation="identity")
    target, weight = torch.randn(12, 3, 2).double(), model[0].weight
    each = opt.loss(spectrum(model), target, spectrum, reduction="none").flatten()
    rows = torch.autograd.grad(each, weight, torch.eye(72).double(), True, is_grads_batched=True)
    torch.testing.assert_close(rows[0].sum(0), torch.autograd.grad(each.sum(), weight)[0])


@pytest.mark.parametrize("task", ["satisfied hinge", "narrow hinge", "none", "stated"])
def test_the_term_is_whole_where_the_task_loss_masks_nothing(task):
    model, opt, past = aged()
    model[-1].weight.data *= 8
    labels = model(X).argmax(1).where(Y > 0, Y)
    criterion = {
        "satisfied hinge": lambda out: F.multi_margin_loss(out, labels),
        "narrow hinge": lambda out: F.multi_margin_loss(out, labels, margin=0.1),
        "none": lambda out: 0,
        "stated": lambda out: F.cross_entropy(out[:4], labels[:4]),
    }[task]
    assert (F.multi_margin_loss(model(X), labels, reduction="none") == 0).any()
    term = 0.1 * reference.retrospective(output := model(X), past, labels).mean()
    expected = gradients(model, criterion(output) + term)
    stated = {"ignore_index": -100} if task == "stated" else {}
    term = opt.loss(output := model(X), labels, forward, **stated)
    torch.testing.assert_close(gradients(model, criterion(output) + term), expected)


@pytest.mark.parametrize("activation", ["identity", "sigmoid"])
def test_the_default_norm_keeps_the_predicted_mean(activation):
    target, x, model = (
        (torch.arange(100) < 21).float()[:, None],
        torch.ones(100, 1),
        nn.Linear(1, 1),
    )
    criterion = F.mse_loss if activation == "identity" else F.binary_cross_entropy_with_logits
    opt = RetroWrapper(torch.optim.SGD(model.parameters(), 0.2), model, activation=activation)
    for _ in range(400):
        opt.step(lambda net: net(x), target=target, criterion=criterion)
    mean = model(x).mean() if activation == "identity" else model(x).sigmoid().mean()
    assert mean.item() == pytest.approx(0.21, abs=2e-3)


@pytest.mark.parametrize("wrapper", [RetroWrapper, DistillWrapper])
def test_a_model_that_ends_in_a_sigmoid(wrapper):
    labels = torch.eye(3).double()[Y]
    model, opt, _ = aged(wrapper, activation="sigmoid")
    expected = in_each_form(opt, model, labels, nn.BCEWithLogitsLoss())
    model, opt, _ = aged(wrapper, h.make_model().append(nn.Sigmoid()), activation="sigmoid")
    with pytest.raises(ValueError, match=r"through a sigmoid.*BCELoss"):
        opt.loss(model(X)[:, 0], labels[:, 0], lambda net: net(X)[:, 0])
    torch.testing.assert_close(in_each_form(opt, model, labels, nn.BCELoss()), expected)


def test_probabilities_are_not_taken_for_logits():
    logits = torch.randn(12, 3, requires_grad=True)
    with pytest.raises(ValueError, match=r"through a softmax.*log\(\)"):
        distillation_loss(logits.softmax(1), logits.softmax(1), Y)


@pytest.mark.parametrize("squash", [partial(F.softmax, dim=1), torch.sigmoid])
def test_a_model_that_squashes_only_in_eval_mode(squash):
    class Squashing(nn.Linear):
        def forward(self, x):
            return super().forward(x) if self.training else squash(super().forward(x))

    model, opt, _ = aged(DistillWrapper, Squashing(5, 3).double())
    with pytest.raises(ValueError, match="past_mode='train'"):
        opt.loss(model(X)[:6], Y[:6], lambda net: net(X)[torch.arange(6)])
    model, opt, past = aged(DistillWrapper, Squashing(5, 3).double(), past_mode="train")
    expected = reference.distillation(model(X), past, tolerance=0.1).mean()
    torch.testing.assert_close(opt.loss(model(X), Y, forward), expected)


@pytest.mark.parametrize(
    ("length", "target"),
    [(3, Y.view(4, 3)), (4, None), (4, torch.eye(3).double()[Y].view(3, 4, 3))],
)
def test_classes_that_come_last_are_refused(length, target):
    model, opt, _ = aged(DistillWrapper, activation="softmax")
    tokens = X.view(-1, length, 5)
    with pytest.raises(ValueError, match="classes may come last"):
        opt.loss(model(tokens), target, lambda net: net(tokens))


def test_classes_in_dimension_1_may_equal_the_length():
    model, opt, past = aged(DistillWrapper)
    tokens = X.view(4, 3, 5)
    term = opt.loss(model(tokens).mT, Y.view(4, 3), lambda net: net(tokens).mT)
    torch.testing.assert_close(term, reference.distillation(model(X), past, tolerance=0.1).mean())


def test_large_logits_under_save_on_cpu():
    output, past = torch.randn(2, 84, 50_257)
    labels, output = torch.randint(50_257, (84,)), output.clone().requires_grad_()
    with torch.autograd.graph.save_on_cpu():
        (ours,) = torch.autograd.grad(distillation_loss(output, past, labels), output)
    (literal,) = torch.autograd.grad(reference.distillation(output, past).mean(), output)
    torch.testing.assert_close(ours, literal, atol=1e-9, rtol=1e-3)
