import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from retroopt import LabelAudit
from retroopt._audit import backlog
from retroopt._audit.intake import Batch
from retroopt._audit.visits import holds_probabilities, summarised
from tests.audit.runs import LABELS, SAMPLES, TRUE, WRONG, assert_same_state, batches, fed

OUTPUT, Y, INDEX = batches()[0]


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ((OUTPUT, Y, INDEX + SAMPLES), ValueError, r"outside the range 0 to 299.*len\(dataset\)"),
        ((OUTPUT, Y, INDEX - SAMPLES), ValueError, "index holds -"),
        ((OUTPUT, Y, INDEX.float()), TypeError, "index must hold integers"),
        ((OUTPUT, Y, INDEX > 9), TypeError, "For a mask"),
        ((OUTPUT, Y, INDEX[1:]), ValueError, r"index has shape \(49,\)"),
        ((OUTPUT, Y, None), TypeError, "WithIndex"),
        ((OUTPUT, Y, torch.arange(50)), ValueError, "came with label .* not in the batch"),
        ((OUTPUT, (Y + 1) % 5, INDEX), ValueError, f"Sample {INDEX[0]} came with label {Y[0]} and"),
        ((OUTPUT, Y + 1, INDEX), ValueError, "labels holds 5, but output has the classes 0 to 4"),
        ((OUTPUT, Y - 1, INDEX), ValueError, "labels holds -1.*ignore_index"),
        ((OUTPUT, OUTPUT.softmax(1), INDEX), TypeError, "Soft, mixed and multiple labels"),
        ((OUTPUT, F.one_hot(Y), INDEX), TypeError, r"argmax\(1\)"),
        ((OUTPUT, ["cat"] * 50, INDEX), TypeError, "class numbers"),
        ((OUTPUT[:, None], Y, INDEX), ValueError, "tokens or pixels"),
        ((OUTPUT.repeat(1, 2), Y, INDEX), ValueError, "earlier outputs had 5"),
        ((OUTPUT.argmax(1), Y, INDEX), TypeError, "not predicted classes"),
        (({"logits": OUTPUT}, Y, INDEX), TypeError, r"\.logits"),
    ],
)
def test_a_bad_batch_is_refused_and_nothing_is_lost(batch, error, message):
    audit = fed(batches()[:9])
    with pytest.raises(error, match=message):
        audit.update(*batch)
    assert_same_state(fed(batches()[9:], audit), fed(batches()))


def test_two_labels_for_one_sample_in_its_first_batch():
    audit = LabelAudit(SAMPLES)
    with pytest.raises(ValueError, match="Sample 3 came with label"):
        audit.update(OUTPUT[:3], [4, 0, 1], [2, 3, 3])
    assert audit.state_dict()["record"]["labels"].unique().tolist() == [-1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_probabilities_are_refused_and_their_logarithms_are_not(dtype):
    with pytest.raises(ValueError, match="holds probabilities"):
        LabelAudit(SAMPLES).update(OUTPUT.softmax(1).to(dtype), Y, INDEX)
    audit = fed((output.log_softmax(1).to(dtype), *rest) for output, *rest in batches())
    assert torch.equal(audit.compute().flagged, WRONG)


def test_bad_settings_and_an_empty_record():
    with pytest.raises(TypeError, match="samples must be an integer"):
        LabelAudit(range(5))
    with pytest.raises(TypeError, match="in the order of the classes"):
        LabelAudit(5, class_names={"cat": 0})
    with pytest.raises(ValueError, match="5 classes, but class_names has 2"):
        fed(batches(), class_names=["cat", "dog"])
    with pytest.raises(RuntimeError, match="Call update"):
        LabelAudit(5).compute()


def test_lists_arrays_small_integers_and_empty_batches():
    audit = LabelAudit(SAMPLES)
    for number, (output, labels, index) in enumerate(batches()):
        audit.update(output[:0], [], [])
        if number % 2:
            audit.update(output.double(), labels.byte(), index.short())
        else:
            audit.update(output.requires_grad_(), labels.tolist(), index.numpy())
    assert_same_state(audit, fed(batches()), 1e-6)


def test_the_caller_may_reuse_its_tensors():
    audit = LabelAudit(SAMPLES)
    for output, labels, index in batches():
        audit.update(output, labels, index.numpy())
        for tensor in (output, labels, index):
            tensor.zero_()
    assert_same_state(audit, fed(batches()))


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_logit_is_two_classes(shape):
    one = [(output[:, 0] - 4, labels == 0, index) for output, labels, index in batches()]
    two = [(torch.stack([0 * logit, logit], 1), y.long(), index) for logit, y, index in one]
    assert_same_state(fed((logit.view(shape), *rest) for logit, *rest in one), fed(two))


LOGIT, BINARY = 8.0 * (TRUE < 2) - 4, LABELS < 2
ALL = torch.arange(SAMPLES)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_logit_with_the_float_labels_that_its_loss_takes(shape):
    logit, labels = LOGIT.view(shape), BINARY.float().view(shape)
    audit = fed([(logit, labels, ALL), (logit, torch.full_like(labels, -100), ALL)])
    for soft in (0.9 * labels, labels / 0):
        with pytest.raises(ValueError, match="not whole"):
            audit.update(logit, soft, ALL)
    assert_same_state(audit, fed([(LOGIT, BINARY, ALL)]))


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_sigmoid_in_place_of_one_logit_is_refused(epochs):
    audit = fed([(LOGIT.sigmoid(), BINARY, ALL)] * epochs, LabelAudit(SAMPLES + 1))
    with pytest.raises(ValueError, match="before the sigmoid"):
        audit.compute()


def test_a_new_models_logits_are_not_taken_for_a_sigmoid():
    audit = fed([(0.3 + 0.2 * torch.rand(SAMPLES), BINARY, ALL)] * 2)
    with pytest.warns(UserWarning, match="too short"):
        audit.compute()
    result = fed([(LOGIT, BINARY, ALL)] * 3, audit).compute()
    assert torch.equal(result.suggested, (TRUE < 2).long())


class Keyed:
    """Like a slice of a pandas Series, whose keys are not its positions."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values.numpy()


@pytest.mark.parametrize(
    "form", [lambda t: t[:, None], lambda t: np.flip(t.flip(0).numpy()), Keyed]
)
def test_columns_reversed_arrays_and_series(form):
    assert_same_state(fed((o, form(y), form(i)) for o, y, i in batches()), fed(batches()))


def test_autocast_to_another_half_precision_than_the_outputs():
    run = [(output.half(), *rest) for output, *rest in batches()]
    with torch.autocast("cpu", torch.bfloat16):
        audit = fed(run)
    assert_same_state(audit, fed(run))


def test_ignored_rows_and_overflows_are_left_out():
    audit = fed(batches())
    audit.update(OUTPUT[:2], [-100, -100], [0, -1])
    audit.update(torch.tensor([[torch.nan], [torch.inf]]).expand(2, 5), Y[:2], INDEX[:2])
    result = audit.compute()
    assert torch.equal(result.score, fed(batches()).compute().score)
    assert "not finite: 2." in str(result)


def test_masked_classes():
    masked = [(o.index_fill(1, torch.tensor(4), -torch.inf), *rest) for o, *rest in batches()]
    result = fed(masked).compute()
    assert result.score.isfinite().all()
    assert 4 not in result.alternative


def test_inference_mode_autocast_and_another_default_device():
    run = batches()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        audit = fed(run[:12])
        str(audit.compute())
    assert_same_state(fed(run[12:], audit), fed(run), 1e-6)


def test_inside_a_compiled_step():
    audit = LabelAudit(SAMPLES)

    @torch.compile(backend="eager")
    def step(output, labels, index):
        audit.update(output + 0, labels, index)

    for batch in batches():
        step(*batch)
    assert_same_state(audit, fed(batches()))


def test_the_work_on_a_device_reads_no_value():
    batch = Batch(OUTPUT.to("meta"), Y.to("meta"), INDEX)  # Reading from this device raises.
    assert summarised(batch).loss.is_meta
    assert summarised(batch._replace(labels=batch.labels.float())).loss.is_meta
    assert holds_probabilities(batch.output).is_meta


def test_a_late_bad_batch_is_reported_soon_and_costs_only_itself():
    run, audit = batches(size=5), fed(batches(size=5)[:40])
    audit.update(run[0][0], (run[0][1] + 1) % 5, run[0][2])
    rest = iter(run[40:])
    with pytest.raises(ValueError, match=r"left out a recent batch. Sample .* came with label"):
        fed(itertools.islice(rest, 64), audit)
    assert_same_state(fed(rest, audit), fed(run), 1e-6)


def test_a_slow_device_is_never_waited_for(monkeypatch):
    waits, expected = [], fed(batches()).state_dict()
    event = SimpleNamespace(query=lambda: bool(waits), synchronize=lambda: waits.append(1))
    monkeypatch.setattr(backlog, "to_host", lambda tensors, _: (tensors, event))
    audit = fed([*batches()[:9], (OUTPUT, Y + 9, INDEX), *batches()[9:]])
    assert not waits
    with pytest.raises(ValueError, match="labels holds 13"):
        audit.compute()
    torch.testing.assert_close(audit.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu():
    run = [(output.cuda(), y.cuda(), index) for output, y, index in batches(size=5)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        audit = fed(run)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_state(audit, fed(batches()), 1e-3)
