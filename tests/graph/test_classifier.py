import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from retroopt import EmbeddingClassifier

each_classifier = pytest.mark.parametrize("kind", ["1-nn", "10-nn", "25-nn", "svc"])


def blobs(classes, samples=300):
    labels = torch.tensor(classes).repeat(samples // len(classes))
    return torch.eye(4)[labels % 4] + 0.05 * torch.randn(len(labels), 4), labels


@each_classifier
def test_new_classes_need_no_retraining(kind):
    classifier = EmbeddingClassifier(nn.Linear(4, 8), kind).fit(*blobs([0, -3]))
    x, y = blobs([0, -3, 102])
    assert 102 not in classifier.predict(x)
    assert torch.equal(classifier.add(*blobs([102])).predict(x), y)
    assert set(classifier.fit(*blobs([1, 2])).predict(x).tolist()) == {1, 2}


def test_loaders_are_read_in_eval_mode_and_modes_are_restored():
    model = nn.Sequential(nn.Dropout(1.0), nn.BatchNorm1d(4).eval())
    x, y = blobs([0, 1, 2])
    loader = DataLoader(TensorDataset(x, y), batch_size=64)
    assert torch.equal(EmbeddingClassifier(model).fit(loader).predict(loader), y)
    assert [module.training for module in model.modules()] == [True, True, False]


@pytest.mark.parametrize(("normalize", "expected"), [(True, 0), (False, 1)])
def test_normalize(normalize, expected):
    known = torch.tensor([[9.0, 0.0], [1.0, 1.0]])
    classifier = EmbeddingClassifier(None, "1-nn", normalize=normalize).fit(known, torch.arange(2))
    assert classifier.predict(torch.tensor([[1.0, 0.0]])).item() == expected


def test_bad_input_loses_nothing():
    x, y = blobs([0, 1])
    classifier = EmbeddingClassifier(None)
    with pytest.raises(RuntimeError, match="fit"):
        classifier.predict(x)
    classifier.fit(x, y)
    for arguments, message in [
        ((x,), "labels are missing"),
        ((x, y[1:]), "one label for each"),
        ((x, y.float()), "integers"),
        ((x.numpy(), y), "must be a tensor"),
        ((x[:0], y[:0]), "empty"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            classifier.fit(*arguments)
    assert torch.equal(classifier.predict(x), y)


@each_classifier
@pytest.mark.parametrize("shots", [1, 4])
def test_a_class_of_a_few_samples_is_predicted_and_takes_nothing_else(kind, shots):
    few, (x, y) = blobs([102], shots), blobs([0, 1, 102])
    classifier = EmbeddingClassifier(None, kind).fit(*blobs([0, 1])).add(*few)
    assert torch.equal(classifier.predict(few[0]), few[1])
    assert torch.equal(classifier.predict(x), y)


def test_the_samples_of_a_small_class_are_predicted_even_among_others():
    x, y = blobs([0, 1])
    scattered, labels = blobs([0, 1], 4)[0], torch.full((4,), 7)
    classifier = EmbeddingClassifier(None).fit(x, y).add(scattered, labels)
    assert torch.equal(classifier.predict(scattered), labels)
    assert (classifier.predict(x) == y).all()


def test_the_vote_beside_a_small_class_by_hand():
    known = torch.tensor([[0.0], [9.0], [3.0], [4.0], [5.0], [6.0]])
    classifier = EmbeddingClassifier(None, "3-nn", normalize=False)
    classifier.fit(known, torch.tensor([8, 8, 2, 2, 2, 2]))
    # At 1, two vote, from distances 1 and 2. At 7, the points 6, 5 and 9 have a vote each.
    expected = torch.tensor([[1 / 3, 2 / 3], [2 / 3, 1 / 3]])
    torch.testing.assert_close(classifier.predict_proba(torch.tensor([[1.0], [7.0]])), expected)


@pytest.mark.parametrize("count", [1, 4, 10])
def test_among_large_classes_the_vote_is_the_plain_one(count):
    x, y, queries = torch.randn(90, 3), torch.arange(90) % 3 * -5, torch.randn(40, 3)
    ours = EmbeddingClassifier(None, f"{count}-nn", normalize=False).fit(x, y)
    plain = KNeighborsClassifier(count).fit(x.numpy(), y.numpy())
    assert ours.classes.tolist() == [-10, -5, 0]
    assert ours.predict(queries).tolist() == plain.predict(queries.numpy()).tolist()
    assert ours.predict_proba(queries).numpy() == pytest.approx(plain.predict_proba(queries))


@each_classifier
def test_probabilities_follow_the_classes(kind):
    classifier = EmbeddingClassifier(None, kind).fit(*blobs([5, -4])).add(*blobs([2], 4))
    x, y = blobs([5, -4, 2], 30)
    probabilities = classifier.predict_proba(x)
    torch.testing.assert_close(probabilities.sum(1), torch.ones(30))
    assert torch.equal(classifier.classes[probabilities.argmax(1)], y)


@each_classifier
def test_the_neighbours_are_counted_through_every_addition(kind):
    (x, y), queries = blobs([0, 1, 2], 60), torch.randn(7, 4)
    classifier = EmbeddingClassifier(None, kind, normalize=False)
    found = classifier.fit(x[:20], y[:20]).add(x[20:], y[20:]).kneighbors(queries, 3)
    distances, indices = torch.cdist(queries, x).topk(3, largest=False)
    torch.testing.assert_close(tuple(found), (distances, indices, y[indices]))
    usual = 10 if kind == "svc" else int(kind[:-3])
    assert classifier.kneighbors(queries).indices.shape == (7, usual)


def test_no_inputs_give_empty_results():
    classifier = EmbeddingClassifier(None).fit(*blobs([0, 1]))
    for nothing in (torch.zeros(0, 4), []):
        assert classifier.predict(nothing).shape == (0,)
        assert classifier.predict_proba(nothing).shape == (0, 2)
        assert classifier.kneighbors(nothing).labels.shape == (0, 10)


def test_what_cannot_be_done_is_refused():
    x, y = blobs([0, 1], 20)
    fitted = EmbeddingClassifier(None, "svc").fit(x, y).add(*blobs([2], 1))
    for attempt, message in [
        *((lambda k=k: EmbeddingClassifier(None, k), "kind must") for k in ("0-nn", "knn", 5)),
        (lambda: EmbeddingClassifier(None, normalize="False"), "normalize must be"),
        (lambda: fitted.kneighbors(x, 22), "only 21 samples"),
        (lambda: fitted.predict_proba(x), "Class 2 has one sample"),
        (lambda: fitted.add(x[:, :3], y), "3 and 4 dimensions"),
        (lambda: fitted.fit(x, y * 0), "two classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()
