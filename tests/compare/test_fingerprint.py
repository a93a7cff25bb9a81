"""Whatever a training function's result can depend on changes its fingerprint."""

import re
import sys

import pytest

from retroopt._compare.fingerprint import fingerprint

SOURCE = """
import argparse, dataclasses, functools, threading
import numpy as np, torch
import user_module

EPOCHS = 10
OPTIONS = argparse.Namespace(lr=0.11, lock=threading.Lock())
ARRAY, TENSOR = np.full(3, 12), torch.full((3,), 13.0).bfloat16()
SPARSE, PRETRAINED = (14 * torch.eye(2)).to_sparse(), torch.nn.Dropout(0.15)

@dataclasses.dataclass
class Config:
    width: int = 16

class Net(torch.nn.Module):
    def forward(self, x):
        return x * 17
    @staticmethod
    def scale():
        return 18
    @property
    def depth(self):
        return 19

@torch.no_grad()
def evaluate():
    return 20

@functools.cache
def load():
    return 21

def make(captured):
    def train(seed, wrap, default=22):
        import lazy_user_module
        used = EPOCHS, OPTIONS, ARRAY, TENSOR, SPARSE, PRETRAINED, Config(), Net(), captured
        return used, [evaluate() + load() for _ in range(23)], user_module.RATE
    return train

train = make(24)
"""


@pytest.fixture
def digest(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lazy_user_module").mkdir()
    for name in ("user_module", "lazy_user_module/__init__", "lazy_user_module/inner"):
        (tmp_path / f"{name}.py").write_text("RATE = 1")

    def of(source):
        namespace = {"__name__": "__main__"}
        exec(source, namespace)
        return fingerprint(namespace["train"])

    yield of
    del sys.modules["user_module"]


@pytest.mark.parametrize("number", range(10, 25))
def test_any_number_within_reach(digest, number):
    changed, places = re.subn(rf"\b{number}\b", "99", SOURCE)
    assert places == 1
    assert digest(SOURCE) != digest(changed)


def test_the_users_other_modules(digest, tmp_path):
    digests = {digest(SOURCE)}
    sys.modules["user_module"].RATE = 2
    digests.add(digest(SOURCE))
    (tmp_path / "lazy_user_module" / "inner.py").write_text("RATE = 2")
    assert len(digests | {digest(SOURCE)}) == 3


def test_comments_and_unrelated_code_change_nothing(digest):
    assert digest(SOURCE) == digest("# A comment.\nUNUSED = 1\n" + SOURCE)
