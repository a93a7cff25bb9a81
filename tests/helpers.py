import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retroopt import DistillWrapper, RetroWrapper
from tests.reference import ClassReference, Reference

ROOT = Path(__file__).parents[1]
SAMPLES = 24
WRAPPERS = {"retro": RetroWrapper, "distill": DistillWrapper}
KINDS = {
    "retro": ("retro", {"period": 3, "warmup": 1}),
    "retro-memory": ("retro", {"memory": SAMPLES, "warmup": 1}),
    "distill": ("distill", {"decay": 0.7, "warmup": 1}),
    "distill-memory": ("distill", {"memory": SAMPLES, "warmup": 1}),
    "class-memory": ("distill", {"memory": "classes", "warmup": 1}),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_memory = pytest.mark.parametrize("kind", ["retro-memory", "distill-memory"])
each_snapshot = pytest.mark.parametrize("kind", ["retro", "distill"])


def make_model(batch_norm=False, dropout=0.0, dtype=torch.float64):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
    layers = nn.Linear(5, 8, bias=not batch_norm), norm, nn.Tanh(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(8, 3)).to(dtype)


def make_batches(count, size=8, dtype=torch.float64):
    """(index, x, y), drawn with replacement, so that indices repeat within a batch too."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(SAMPLES, 5, generator=generator, dtype=torch.float64).to(dtype)
    y = torch.randint(3, (SAMPLES,), generator=generator)
    return [(i, x[i], y[i]) for i in torch.randint(SAMPLES, (count, size), generator=generator)]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


def wrap(kind, model, optimizer=None, **changes):
    method, settings = KINDS[kind]
    return WRAPPERS[method](optimizer or sgd(model.parameters()), model, **settings | changes)


def reference(kind, model, make_optimizer=sgd, **changes):
    """The literal algorithm, on a copy of the model."""
    method, settings = KINDS[kind]
    model = copy.deepcopy(model)
    literal = ClassReference if kind == "class-memory" else Reference
    return literal(make_optimizer(model.parameters()), model, method, **settings | changes)


def total_loss(opt, model, batch):
    index, x, y = batch
    output = model(x)
    term = opt.loss(output, y, lambda net: net(x), index=index)
    return F.cross_entropy(output, y) + term


def own_loop(opt, model, batch):
    opt.zero_grad()
    total_loss(opt, model, batch).backward()
    opt.step()


def whole_step(opt, model, batch):
    index, x, y = batch
    opt.step(lambda net: net(x), target=y, criterion=F.cross_entropy, index=index)


each_form = pytest.mark.parametrize("form", [own_loop, whole_step])


def train(opt, model, batches, form=own_loop):
    for batch in batches:
        form(opt, model, batch)
    return model


def train_reference(literal, batches, accumulate=1):
    for start in range(0, len(batches), accumulate):
        literal.train_on(*batches[start : start + accumulate])
    return literal.model


def assert_same(model, other, tolerance=1e-10):
    own, theirs = (list(m.state_dict().values()) for m in (model, other))
    torch.testing.assert_close(own, theirs, atol=tolerance, rtol=0, check_device=False)


def python(*arguments, cwd=ROOT, check=True):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=600
    )
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done
