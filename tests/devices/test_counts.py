"""What a wrapper adds to a step on an accelerator, where each operator and each wait costs time."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from benchmarks.device import checks
from retroopt import DistillWrapper, LabelAudit, graph_smoothness_loss
from tests.devices.pretend import DEVICE


def added(counts, name, form, model):
    """In three later steps, one with a refresh, beyond plain steps and bare past passes."""
    opt, batches = checks.wrapped(name, model), list(checks.batches(DEVICE, 6))
    plain = torch.optim.SGD(model.parameters(), 0.1, 0.5)
    plain.state = opt.state
    for batch in batches[:3]:
        form(opt, model, batch)
    counts.clear()
    for batch in batches[3:]:
        form(opt, model, batch)
    total = Counter(counts)
    counts.clear()
    for _, x, y in batches[3:]:
        plain.zero_grad()
        F.cross_entropy(model.train()(x), y).backward()
        plain.step()
        if opt.memory is None:
            with torch.no_grad():
                model.eval()(x)
    total.subtract(counts)
    return total


@pytest.mark.parametrize("form", checks.FORMS.values())
@pytest.mark.parametrize("name", checks.WRAPPERS)
def test_a_step_adds_the_same_work_at_any_depth(counts, name, form):
    shallow, deep = (added(counts, name, form, checks.network(DEVICE, depth)) for depth in (1, 4))
    assert shallow == deep
    assert shallow["operators"] > 0
    assert (shallow["reads"] > 0) == ("host" in name)
    assert (shallow["uploads"] > 0) == (
        name in ("retro memory", "distill memory") or "host" in name
    )


def test_the_checksums_of_a_quantised_model_are_one_read(counts):
    model = checks.network(DEVICE, 4)
    for layer in model[2::3]:
        layer.register_buffer("packed", torch.zeros(3 << 20, dtype=torch.int8, device=DEVICE))
    opt = DistillWrapper(torch.optim.SGD(model.parameters(), 0.1), model, weight=0)
    opt.step(), opt.step()
    counts.clear()
    while opt.steps < 100:
        opt.step()
    assert counts["reads"] == 1


def test_the_audit_reads_once_for_many_batches(counts):
    audit, batches = LabelAudit(checks.SAMPLES), list(checks.batches(DEVICE, 160))
    for step, (index, x, y) in enumerate(batches):
        if step == 32:  # The first are checked one by one.
            counts.clear()
        audit.update(x, y, index)
    assert 0 < counts["reads"] < 16


@pytest.mark.parametrize("laplacian", ["combinatorial", "random-walk"])
def test_the_smoothness_loss_does_the_same_work_for_any_ordinary_batch(counts, laplacian):
    def work(rows):
        points, labels = torch.randn(rows, 64).to(DEVICE), (torch.arange(rows) % 5).to(DEVICE)
        counts.clear()
        graph_smoothness_loss(points.requires_grad_(), labels, laplacian=laplacian).backward()
        return Counter(counts)

    assert work(30) == work(1000)
