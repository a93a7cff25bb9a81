import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from retroopt import EmbeddingClassifier

each_classifier = pytest.mark.parametrize("kind", ["1-nn", "10-nn", "svc"])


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
