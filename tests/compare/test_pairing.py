import copy
import io
import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from retroopt import DEFAULT_ARMS, UsageError
from tests import helpers as h
from tests.compare.test_runner import ONE_ARM, compare, histories, scripted, train

X = torch.linspace(-2, 2, 120).view(24, 5).sin()
PLAIN = DEFAULT_ARMS["plain"]


def fit(batches, seed, wrap, prepare=lambda model: model):
    model = torch.nn.Linear(5, 5)
    opt = wrap(h.sgd(model.parameters()), model)
    forward = prepare(model)
    for _ in range(2):
        for x in batches():
            opt.zero_grad()
            output, y = forward(x), x.argmax(1)
            (F.cross_entropy(output, y) + opt.loss(output, y, lambda net: net(x))).backward()
            opt.step()
    return F.cross_entropy(model(X), X.argmax(1))


def shuffled():
    return X[torch.randperm(24)].split(8)


@pytest.mark.parametrize("noisy", [False, True], ids=["exact", "as on a GPU"])
def test_a_fixed_seed_left_in_train_is_refused(noisy):
    calls = itertools.count()

    def fixed(seed, wrap):
        torch.manual_seed(42)
        return train(seed, wrap, lr=0.1 + noisy * 1e-4 * next(calls))

    with pytest.raises(UsageError, match=r"seeds have no effect.*manual_seed\(42\)"):
        compare(fixed, seeds=8, arms=ONE_ARM)


def test_fixed_weights_and_batches_are_fine_where_dropout_follows_the_seed():
    def fine_tune(seed, wrap):
        model = h.make_model(dropout=0.5)
        torch.manual_seed(seed)
        h.train(wrap(h.sgd(model.parameters()), model), model, h.make_batches(3))
        return 1.0

    assert len({run.end for run in compare(fine_tune, arms=ONE_ARM).runs}) == 4


def test_a_model_that_is_shared_between_runs_is_refused():
    model = h.make_model()

    def leaky(seed, wrap):
        h.train(wrap(h.sgd(model.parameters()), model), model, h.make_batches(1))
        return 0

    with pytest.raises(UsageError, match="Build the model inside train"):
        compare(leaky)


def loader_batches():
    loader = DataLoader(X, 8, shuffle=True, generator=torch.Generator().manual_seed(0))
    return lambda: loader


def drawn(generator, draw):
    return lambda: lambda: [X[draw(generator)] for _ in range(3)]


@pytest.mark.parametrize(
    "make_batches",
    [
        loader_batches,
        drawn(np.random.default_rng(0), lambda g: g.permutation(24)[:8]),
        drawn(np.random.RandomState(0), lambda g: g.permutation(24)[:8]),
        drawn(random.Random(0), lambda g: g.sample(range(24), 8)),
    ],
    ids=["DataLoader", "Generator", "RandomState", "Random"],
)
def test_a_loaders_own_generator_gives_paired_batches_that_follow_the_seed(make_batches):
    run = partial(compare, partial(fit, make_batches()), arms={"twin": PLAIN})
    result = run()
    plain, twin = (result.runs_of(row) for row in result.rows)
    assert result.row("twin").differences == [0, 0]
    assert list(plain[0].batches) == ["1", "2", "4"]
    assert twin[0].batches == plain[0].batches != plain[1].batches
    assert histories(run()) == histories(result)  # The generator was put back.


def test_a_loader_that_goes_on_from_run_to_run_is_refused():
    endless = itertools.cycle(X.split(5))
    with pytest.raises(UsageError, match=r"different batches.*Build the loader inside train"):
        compare(partial(fit, lambda: itertools.islice(endless, 2)))


def test_batches_that_part_later_are_pointed_out():
    def drawing(optimizer, model):
        torch.rand(1)  # While the arm is built, this does no harm.
        optimizer.register_step_post_hook(lambda *_: torch.rand(1))
        return PLAIN(optimizer, model)

    printed = str(compare(partial(fit, shuffled), arms={"drawing": drawing, **DEFAULT_ARMS}))
    assert "By step 4, drawing had other batches than plain" in printed
    assert printed.count("other batches") == 1


def saved_and_copied(model):
    torch.save(copy.deepcopy(model), io.BytesIO())
    return model


def mapped(model):
    torch.func.vmap(model)(X)
    return model


@pytest.mark.filterwarnings("error::UserWarning", "ignore:`torch.jit.trace")
@pytest.mark.parametrize(
    "prepare",
    [
        saved_and_copied,
        mapped,
        pytest.param(
            lambda model: torch.jit.trace(model, X),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="removed from torch"),
        ),
        partial(torch.compile, backend="eager", fullgraph=True),
        lambda model: torch.compile(lambda x: model(x), backend="eager", fullgraph=True),
    ],
    ids=["saved", "under vmap", "traced", "compiled", "in a compiled function"],
)
def test_watching_the_batches_changes_nothing(prepare):
    run = partial(compare, arms={"twin": PLAIN}, seeds=6)
    expected = histories(run(partial(fit, shuffled)))
    assert histories(run(partial(fit, shuffled, prepare=prepare))) == expected


def test_watching_the_batches_does_not_compile_the_model_again_and_again():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Own(torch.nn.Linear):  # torch 2.11 does not compile one of its own modules in place.
        def forward(self, x):
            return F.linear(x, self.weight, self.bias)

    def compiled_in_place(model):
        model.__class__ = Own
        model.compile(backend=backend)
        return model

    torch.compiler.reset()
    compare(partial(fit, shuffled, prepare=compiled_in_place), arms={"twin": PLAIN}, seeds=6)
    assert 0 < len(graphs) <= 3  # With the hook, without it, and for the evaluation's batch size.


def test_the_callers_generators_are_put_back():
    def states():
        devices = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
        tensors = [state.tolist() for state in (torch.get_rng_state(), *devices)]
        return tensors, random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    compare(train, arms=ONE_ARM)
    assert states() == before


def test_each_devices_generator_is_put_back_on_a_pretended_gpu(monkeypatch):
    states = {0: "first", 1: "second"}
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state", states.get)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, i: states.update({i: state}))
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda s: states.update({0: s, 1: s}))
    seen = []
    compare(scripted(lambda _: seen.append(states[1]) or 0), arms=ONE_ARM)
    assert (seen, states) == ([0, 0, 1, 1], {0: "first", 1: "second"})
