import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as distributed

from tests import helpers as h

STOPS = (0, 1, 4, 6)  # Before any step, in warm-up, in mid-period, and at a refresh.
BATCHES = h.make_batches(9)
STORED = Path(__file__).parent / "checkpoints"


def build(kind):
    model = h.make_model(batch_norm=True, dropout=0.3)
    extra = {} if "memory" in kind else {"past_mode": "train"}
    return model, h.wrap(kind, model, torch.optim.Adam(model.parameters(), 0.05), warmup=2, **extra)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def entry(state):
    return state["param_groups"][0]["retroopt"]


def resume_all(path):
    """Runs in the new process."""
    finished = {}
    for (kind, stop), saved in torch.load(path, weights_only=True).items():
        model, opt = build(kind)
        model.load_state_dict(saved["model"])
        opt.load_state_dict(saved["opt"])
        torch.set_rng_state(saved["rng"])
        finished[kind, stop] = h.train(opt, model, BATCHES[stop:]).state_dict()
    torch.save(finished, path)


def continue_class_memory(literal, saved):
    """Its stored run weighed the samples otherwise, so the reference starts from the checkpoint."""
    stored = entry(saved["opt"])
    literal.model.load_state_dict(saved["model"])
    literal.optimizer.load_state_dict(copy.deepcopy(saved["opt"]))
    literal.weight, literal.temperature, literal.step_number = 0.7, 2.0, stored["steps"] + 1
    rows = enumerate(zip(*stored["past"]["tables"], strict=True))
    literal.classes = {c: (row[:-1], row[-1], samples) for c, (row, samples) in rows if samples}
    return stored["steps"]


def test_resuming_in_a_new_process_is_exact(tmp_path):
    saved, expected, path = {}, {}, tmp_path / "all.pt"
    for kind in h.KINDS:
        model, opt = build(kind)
        opt.weight = 0.4  # The new wrapper must get this from the checkpoint.
        for step, batch in enumerate(BATCHES):
            if step in STOPS:
                state = {"model": model.state_dict(), "opt": opt.state_dict()}
                saved[kind, step] = copy.deepcopy(state | {"rng": torch.get_rng_state()})
            h.own_loop(opt, model, batch)
        expected |= {(kind, stop): model.state_dict() for stop in STOPS}
    torch.save(saved, path)
    h.python("-c", f"from {__name__} import resume_all; resume_all({str(path)!r})")
    torch.testing.assert_close(torch.load(path), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("file", "kind"),
    [(file, kind) for file in sorted(STORED.glob("format-*.pt")) for kind in torch.load(file)],
    ids=lambda value: getattr(value, "stem", value),
)
@pytest.mark.parametrize("sharded", [False, True], ids=["file", "distributed"])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_stored_checkpoints_keep_loading(kind, file, sharded, tmp_path):
    # Each holds, for every kind, a run that was stopped after four of its batches.
    saved, model = torch.load(file, weights_only=True)[kind], h.make_model()
    as_saved = {"tolerance": None} if file.stem == "format-1" else {}
    opt, literal = h.wrap(kind, model), h.reference(kind, model, **as_saved)
    literal.model.load_state_dict(saved["start"])
    done = continue_class_memory(literal, saved) if kind == "class-memory" else 0
    if sharded:  # That format loads into today's state, and refuses if it has a key more.
        dcp.save(saved["opt"], checkpoint_id=tmp_path)
        h.train(opt, model, BATCHES[:1])
        saved["opt"] = opt.state_dict()
        dcp.load(saved["opt"], checkpoint_id=tmp_path)
    model.load_state_dict(saved["model"])
    opt.load_state_dict(saved["opt"])
    batches = saved["batches"]
    h.assert_same(h.train(opt, model, batches[4:]), h.train_reference(literal, batches[done:]))


@pytest.mark.parametrize("kind", ["retro", "retro-memory", "distill", "distill-memory"])
@pytest.mark.parametrize("release", ["0.1.0", "0.2.1", "0.3.0"])
def test_wrappers_that_a_release_pickled_whole_train_on(kind, release):
    # Our own files: for every kind, (model, wrapper) after four of the batches.
    model, opt = torch.load(STORED / f"pickled-{release}.pt", weights_only=False)[kind]
    saved = torch.load(STORED / "format-2.pt", weights_only=True)[kind]
    literal = h.reference(kind, model, **{"tolerance": None} if release == "0.1.0" else {})
    literal.model.load_state_dict(saved["start"])
    batches = saved["batches"]
    h.assert_same(h.train(opt, model, batches[4:]), h.train_reference(literal, batches))


def test_a_saved_norm_outlives_the_new_default():
    opt = h.wrap("retro", h.make_model())
    opt.load_state_dict(torch.load(STORED / "format-2.pt", weights_only=True)["retro"]["opt"])
    assert opt.norm == "l1"


def test_the_current_format_has_a_stored_checkpoint():
    version = entry(build("retro")[1].state_dict())["format"]
    assert torch.load(STORED / f"format-{version}.pt").keys() == h.KINDS.keys()


@h.each_snapshot
def test_the_optimizer_may_be_loaded_before_a_model_with_frozen_weights(kind):
    model, resumed = h.make_model(), h.make_model()
    model[0].requires_grad_(False).weight.mul_(2), resumed[0].requires_grad_(False)
    opt, again = h.wrap(kind, model), h.wrap(kind, resumed)
    h.train(opt, model, BATCHES[:4])
    again.load_state_dict(through_a_file(opt.state_dict()))
    resumed.load_state_dict(model.state_dict())
    h.assert_same(h.train(again, resumed, BATCHES[4:]), h.train(opt, model, BATCHES[4:]), 0)


@h.each_kind
def test_a_loaded_state_is_not_shared(kind):
    model, opt = build(kind)
    h.train(opt, model, BATCHES[:4])
    state = through_a_file(opt.state_dict())
    before = copy.deepcopy(entry(state)["past"])
    opt.load_state_dict(state)
    h.train(opt, model, BATCHES)
    assert repr(entry(state)["past"]) == repr(before)


@h.each_kind
def test_a_plain_optimizers_checkpoint_starts_the_clock_afresh(kind):
    model = h.make_model()
    literal = h.reference(kind, model, weight=0)
    model.load_state_dict(h.train_reference(literal, BATCHES[:3]).state_dict())
    opt, fresh = h.wrap(kind, model), h.reference(kind, model)
    for optimizer in (opt, fresh.optimizer):
        optimizer.load_state_dict(through_a_file(literal.optimizer.state_dict()))
    h.assert_same(h.train(opt, model, BATCHES), h.train_reference(fresh, BATCHES))


def test_loading_before_wrapping_would_lose_the_past():
    model = h.make_model()
    plain = h.sgd(model.parameters())
    plain.load_state_dict(h.wrap("retro", model).state_dict())
    with pytest.raises(ValueError, match="Wrap a new optimizer first"):
        h.wrap("retro", model, plain)


@h.each_kind
def test_the_past_follows_the_model_to_another_device(kind):
    model, opt = build(kind)
    h.train(opt, model, BATCHES[:4])
    state, (model, opt) = opt.state_dict(), build(kind)
    opt.load_state_dict(state)
    model.to("meta")
    term = h.total_loss(opt, model, [tensor.to("meta") for tensor in BATCHES[0]])
    assert term.is_meta


def test_compile_adds_no_prefix():
    model = h.make_model()
    names = entry(h.wrap("retro", model).state_dict())["past"]["names"]
    model[0] = torch.compile(model[0])
    assert entry(h.wrap("retro", torch.compile(model)).state_dict())["past"]["names"] == names


def trained_state(kind, optimizer=torch.optim.Adam, edit=lambda model: None, **settings):
    model = h.make_model(batch_norm=True)
    edit(model)
    opt = h.wrap(kind, model, optimizer(model.parameters()), **settings)
    h.train(opt, model, BATCHES[:2])
    return opt.state_dict()


def assert_refused(kind, state, message):
    (model, opt), (twin, twin_opt) = build(kind), build(kind)
    for pair in ((opt, model), (twin_opt, twin)):
        torch.manual_seed(0)
        h.train(*pair, BATCHES[:4])
        if pair[0] is opt:
            with pytest.raises(ValueError, match=message):
                opt.load_state_dict(state)
        h.train(*pair, BATCHES[4:])
    h.assert_same(model, twin, 0)


def key_paths(tree):
    for key, value in tree.items():
        yield [key]
        if isinstance(value, dict):
            yield from ([key, *rest] for rest in key_paths(value))


@h.each_kind
def test_a_state_that_lacks_any_key_is_refused(kind):
    whole = trained_state(kind)
    for *parents, last in key_paths(entry(whole)):
        state = copy.deepcopy(whole)
        tree = entry(state)
        for key in parents:
            tree = tree[key]
        del tree[last]
        assert_refused(kind, state, last)
    for key in ("state", "param_groups"):
        assert_refused(kind, {k: v for k, v in whole.items() if k != key}, key)
    del whole["state"][0]["exp_avg"]
    assert_refused(kind, whole, "parameter 0 is incomplete")


def test_foreign_states_are_refused():
    def widen(model):
        model[-1] = torch.nn.Linear(8, 4).double()

    def rename(model):
        model[-1] = torch.nn.Sequential(model[-1])

    newer = trained_state("retro")
    entry(newer)["format"] += 1
    assert_refused("retro", newer, "upgrade retroopt")
    assert_refused("retro", trained_state("distill"), "distillation term")
    assert_refused("retro", trained_state("retro-memory"), "memory=24")
    assert_refused("retro-memory", trained_state("retro-memory", memory=30), "memory=30")
    assert_refused("retro", trained_state("retro", edit=widen), r"4\.(weight|bias)' in shape")
    assert_refused("retro", trained_state("retro", edit=rename), r"4\.0\.weight.*lacks")
    assert_refused("retro", trained_state("retro", torch.optim.AdamW), "for AdamW, not Adam")
    assert_refused("retro", torch.optim.SGD(build("retro")[0].parameters()).state_dict(), "betas")
    assert_refused("retro", h.make_model().state_dict(), "param_groups")


@h.each_kind
def test_saving_through_torch_distributed_does_not_tick_the_clock(kind):
    # With no state to save, as in plain SGD, every save makes a step at learning rate zero.
    model = h.make_model()
    opt, literal = (
        h.wrap(kind, model, torch.optim.SGD(model.parameters())),
        h.reference(kind, model, torch.optim.SGD),
    )
    for batch in BATCHES:
        opt.zero_grad()
        distributed.get_optimizer_state_dict(model, opt)
        h.own_loop(opt, model, batch)
    h.assert_same(model, h.train_reference(literal, BATCHES))


def test_a_flattened_distributed_state_does_not_lose_the_past_silently():
    model, opt = build("retro")
    h.train(opt, model, BATCHES[:2])
    options = distributed.StateDictOptions(flatten_optimizer_state_dict=True)
    state = distributed.get_optimizer_state_dict(model, opt, options=options)
    with pytest.warns(UserWarning, match="flatten_optimizer_state_dict"):
        distributed.set_optimizer_state_dict(model, opt, state, options=options)
