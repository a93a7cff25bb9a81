"""A new term and a new source are each a small class, and need no change to the package."""

import pytest
import torch

from retroopt import _checks
from retroopt._settings import Setting
from retroopt._sources.snapshot import Snapshot
from retroopt._sources.source import Source
from retroopt._terms.term import Term
from retroopt._wrappers.core import PastWrapper
from tests import helpers as h


class Drift(Term):
    name = "drift"
    power = Setting(_checks.positive, adjustable=True)

    def formula(self, output, past, target, activation):
        return (output - past).abs().pow(self.power).sum(1)


class LastBatchMean(Source):
    mean = noted = torch.zeros(3)

    def recall(self, request):
        return self.mean.to(request.output).expand_as(request.output), None

    def note(self, request, term):
        self.noted = request.output.detach().mean(0)

    def advance(self, step):
        self.mean = self.noted

    def state_dict(self):
        return {"mean": self.mean}

    def prepare_load(self, state):
        return lambda: setattr(self, "mean", state["mean"])


def joined(model, source):
    term = Drift(weight=0.1, activation=None, power=3)
    return PastWrapper(h.sgd(model.parameters()), model, term, source)


@h.each_form
def test_a_new_term_on_a_new_source(form):
    model, twin, batches = h.make_model(), h.make_model(), h.make_batches(6)
    opt, plain, mean = joined(model, LastBatchMean()), h.sgd(twin.parameters()), 0
    opt.power = 2
    h.train(opt, model, batches[:3], form)
    state, opt = opt.state_dict(), joined(model, LastBatchMean())
    opt.load_state_dict(state)
    h.train(opt, model, batches[3:], form)
    for _, x, y in batches:
        plain.zero_grad()
        output = twin(x)
        term = 0.1 * (output - mean).square().sum(1).mean()
        (torch.nn.functional.cross_entropy(output, y) + term).backward()
        plain.step()
        mean = output.detach().mean(0)
    h.assert_same(model, twin)
    with pytest.raises(ValueError, match="power must be"):
        opt.power = 0


def test_a_new_term_on_the_snapshot():
    model, [batch] = h.make_model(), h.make_batches(1)
    opt, first = joined(model, Snapshot(period=9, decay=0, past_mode="eval")), model(batch[1])
    h.train(opt, model, [batch])
    h.total_loss(opt, model, batch)
    drift = (model(batch[1]) - first).abs().pow(3).sum(1).mean()
    torch.testing.assert_close(opt.last_term, 0.1 * drift)
