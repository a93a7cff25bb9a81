import itertools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from retroopt import LabelAudit
from retroopt._audit import record
from tests import helpers as h
from tests.audit.runs import LABELS, SAMPLES, TRUE, WRONG, assert_same_state, batches, fed


def test_it_flags_the_wrong_labels_and_suggests_the_true_ones():
    result = fed(batches()).compute()
    assert torch.equal(result.flagged, WRONG)
    assert torch.equal(result.suggested, TRUE)
    assert torch.equal(result.labels, LABELS)
    assert result.wrong_share == pytest.approx(28 / 300, abs=0.002)
    assert set(result.most_suspect(int(WRONG.sum())).tolist()) == set(range(0, SAMPLES, 11))
    assert result.score[result.most_suspect()].diff().max() <= 0
    pairs = list(zip(LABELS[WRONG].tolist(), TRUE[WRONG].tolist(), strict=True))
    assert {(c.label, c.suggested): c.samples for c in result.confusions} == {
        pair: pairs.count(pair) for pair in pairs
    }
    assert result.confusions[0].samples == max(map(pairs.count, pairs))


def test_scores_worked_out_by_hand():
    # Every sample gets the probabilities (0.7, 0.2, 0.1). Six have label 0, and four label 1.
    labels, audit = torch.tensor([0] * 6 + [1] * 4), LabelAudit(10)
    for _ in range(2):
        audit.update(torch.tensor([[0.7, 0.2, 0.1]]).log().expand(10, 3), labels, torch.arange(10))
    with pytest.warns(UserWarning, match="little better than guessing"):
        result = audit.compute()
    # Each votes 0.7^6 for class 0. The four wrong votes are under the discount, so all pairs share
    # them, with one more for the prior, and a label's odds are that rate times (1 - p) / p.
    rate = (4 * 0.7**6 + 1) / (10 * 0.7**6 + 1) / 2
    expected = [math.log(rate * 0.3 / 0.7)] * 6 + [math.log(rate * 0.8 / 0.2)] * 4
    assert result.score.tolist() == pytest.approx(expected, abs=1e-5)
    assert result.alternative.tolist() == [1] * 6 + [0] * 4


def test_a_contradiction_counts_for_more_between_classes_that_are_often_mixed_up():
    labels = TRUE.clone()
    labels[0:100:5], labels[2] = 1, 3
    result = fed([(5 * torch.eye(5)[TRUE], labels, torch.arange(SAMPLES))] * 2).compute()
    assert result.score[0] > result.score[2] + 2 > result.score[1]


def test_clean_labels_get_no_flags():
    result = fed((output, TRUE[index], index) for output, _, index in batches()).compute()
    assert (result.wrong_share, result.flagged.any(), result.confusions) == (0, False, [])
    assert torch.equal(result.suggested, TRUE)


def audited_training(x, y, epochs):
    model = nn.Sequential(nn.Linear(x.shape[1], 128), nn.ReLU(), nn.Linear(128, int(y.max()) + 1))
    optimizer, audit = torch.optim.Adam(model.parameters(), 0.005), LabelAudit(len(y))
    for _ in range(epochs):
        for index in torch.randperm(len(y)).split(100):
            output = model(x[index])
            audit.update(output, y[index], index)
            optimizer.zero_grad()
            F.cross_entropy(output, y[index]).backward()
            optimizer.step()
    return model, audit.compute()


@pytest.mark.parametrize("share", [0.03, 0.3])
def test_the_flags_follow_the_share_of_errors_in_a_run_that_memorises_them(share):
    true = torch.arange(600) % 4
    x, wrong = torch.randn(600, 40) + 5 * torch.eye(40)[true], torch.rand(600) < share
    y = torch.where(wrong, (true + torch.randint(1, 4, (600,))) % 4, true)
    model, result = audited_training(x, y, epochs=60)
    assert torch.equal(model(x).argmax(1), y)
    assert 2 * (result.flagged & wrong).sum() / (result.flagged.sum() + wrong.sum()) > 0.85


def test_a_rare_class_that_is_learned_late_is_mostly_spared():
    y = (torch.arange(1000) % 20 == 0).long()
    x = torch.randn(1000, 10) + 4 * y[:, None] * torch.eye(10)[0]
    _, result = audited_training(x, y, epochs=10)
    assert result.too_short is None
    assert result.flagged.sum() < 20  # Of the class's 50.


@given(st.integers(0, 1000))
def test_pooling_rivals_keeps_the_two_largest_sums(seed):
    generator = torch.Generator().manual_seed(seed)
    own, new = torch.rand(2, 20, 4, generator=generator).argsort(2)[..., :2]
    sums, new_sums = torch.rand(2, 20, 2, generator=generator)
    dense = torch.zeros(20, 4).scatter_add(1, own, sums).scatter_add(1, new, new_sums).topk(2)
    torch.testing.assert_close(record.strongest(own, sums, new, new_sums), dense[::-1])


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1), st.integers(1, 9))
def test_visits_and_forgetting_are_counted_in_order_even_within_a_batch(events, size):
    index, right = map(torch.tensor, zip(*events, strict=True))
    audit = LabelAudit(4)
    for at, logit in zip(index.split(size), (right.float() - 0.5).split(size), strict=True):
        audit.update(logit, torch.ones_like(at), at)
    saved = audit.state_dict()["record"]
    for sample in range(4):
        own = right[index == sample].tolist()
        assert saved["visits"][sample] == len(own)
        assert saved["forgotten"][sample] == list(itertools.pairwise(own)).count((True, False))


def test_the_batch_size_and_a_look_on_the_way_change_nothing():
    audit = fed(batches(size=50)[:15])
    audit.compute()
    assert_same_state(fed(batches(size=50)[15:], audit), fed(batches(size=7)), 1e-6)


def test_a_large_data_set_is_judged_in_slices_to_the_same_result(monkeypatch):
    whole = fed(batches()).compute()
    monkeypatch.setattr(record, "_SLICE", 64)
    torch.testing.assert_close(fed(batches()).compute().score, whole.score)


def test_samples_never_seen_are_marked_and_rank_last():
    result = fed(batches(), LabelAudit(SAMPLES + 2)).compute()
    for column, value in [("score", -math.inf), ("suggested", -1), ("visits", 0), ("flagged", 0)]:
        assert getattr(result, column)[SAMPLES:].tolist() == [value] * 2
    assert len(result.most_suspect()) == SAMPLES
    assert torch.equal(result.flagged[:SAMPLES], WRONG)
    assert "Never seen, and so not judged: 2 of 302" in str(result)


@pytest.mark.parametrize(
    ("run", "reason"), [({"epochs": 1}, "seen only once"), ({"strength": 0.0}, "little better")]
)
def test_a_run_that_cannot_tell_says_so_and_flags_nothing(run, reason):
    with pytest.warns(UserWarning, match=f"too short.*{reason}"):
        result = fed(batches(**run)).compute()
    assert reason in result.too_short
    assert reason in str(result)
    assert math.isnan(result.wrong_share)
    assert not result.flagged.any()
    assert result.score.isfinite().all()


def test_a_class_that_the_model_never_learned_is_named():
    output = 9 * torch.eye(5)[TRUE.clamp(max=3)]
    result = fed([(output, TRUE, torch.arange(SAMPLES))] * 2).compute()
    assert "hard to learn: 4." in str(result)


def test_the_record_does_not_grow_with_the_classes():
    def size(classes):
        audit = fed([(torch.randn(9, classes), torch.arange(9) % 2, torch.arange(9))])
        return sum(column.nbytes for column in audit.state_dict()["record"].values())

    assert size(2) == size(50_000) == 41 * SAMPLES


@pytest.mark.filterwarnings("ignore:The run was too short")
def test_training_and_its_random_streams_are_untouched():
    def run(audit):
        model = h.make_model(batch_norm=True, dropout=0.5)
        optimizer = h.sgd(model.parameters())
        random.seed(0)
        np.random.seed(0)
        for index, x, y in h.make_batches(30):
            output = model(x)
            if audit:
                audit.update(output, y, index)
            F.cross_entropy(output, y).backward()
            optimizer.step()
        if audit:
            audit.state_dict()
            str(audit.compute())
        return model, (torch.rand(1).item(), random.random(), np.random.rand())

    (model, draws), (plain, plain_draws) = run(LabelAudit(h.SAMPLES)), run(None)
    h.assert_same(model, plain, tolerance=0)
    assert draws == plain_draws
