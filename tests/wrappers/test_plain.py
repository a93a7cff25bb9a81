"""The wrapper of a comparison's plain arm."""

import torch
import torch.nn.functional as F

from retroopt import DEFAULT_ARMS
from tests import helpers as h


@h.each_form
def test_it_trains_as_its_optimizer_does_whatever_it_is_told(form):
    model, batches = h.make_model(batch_norm=True), h.make_batches(5)
    literal = h.reference("retro", model, weight=0)
    opt = DEFAULT_ARMS["plain"](h.sgd(model.parameters()), model, weight=1, temperature=2)
    opt.weight, opt.kappa = 3, 2 * opt.kappa
    opt.snapshot()
    h.assert_same(h.train(opt, model, batches, form), h.train_reference(literal, batches), 0)
    assert (opt.weight, opt.active, opt.steps, opt.temperature, opt.kappa) == (0, False, 5, 2, 4)
    assert opt.state_dict()["param_groups"][0]["retroopt"]["past"] == {}


def test_it_needs_no_target_closure_or_index():
    model, [(_, x, y)] = h.make_model(), h.make_batches(1)
    opt, output = DEFAULT_ARMS["plain"](h.sgd(model.parameters()), model), model(x)
    assert opt.loss(output, None) == 0
    assert (
        opt.loss(output, y, reduction="none").shape == F.nll_loss(output, y, reduction="none").shape
    )
    assert torch.equal(opt.past(lambda net: net(x)), output)
