"""Cora and Citeseer, in the split of Yang, Cohen and Salakhutdinov (2016)."""

import hashlib
import pickle
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.data.files import fetched

_URL = (
    "https://raw.githubusercontent.com/kimiyoung/planetoid/"
    "af6abf468a772cc055bec88c52e4d6f51b7c37e3/data/"
)
_PARTS = ("allx", "ally", "graph", "test.index", "tx", "ty", "x", "y")
# The files are pickles, so only the publisher's very bytes are opened. Each digest is of the parts
# above, joined in that order.
_SHA256 = {
    "cora": "90e586ac50c217480f796143b94b3b1e97bcd0ea8a8067b407c9049c8352d82e",
    "citeseer": "508a3d202ae2da2b638d1aa149e253db78246646c05cc792e28710869f81c084",
}


class Citations(NamedTuple):
    """Under torch-geometric's names. No edge comes twice, and none is a loop."""

    x: Tensor
    y: Tensor
    edge_index: Tensor
    train_mask: Tensor
    val_mask: Tensor
    test_mask: Tensor

    @property
    def num_features(self) -> int:
        return self.x.shape[1]


def planetoid(name: str, folder: Path) -> Citations:
    folder = folder / "planetoid"
    files = [fetched(folder / f"ind.{name}.{part}", f"{_URL}ind.{name}.{part}") for part in _PARTS]
    if hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest() != _SHA256[name]:
        raise ValueError(
            f"The ind.{name} files in {folder} are not the publisher's, and pickles can run code. "
            "Remove them to download them again."
        )
    parts = dict(zip(_PARTS, map(Path.read_bytes, files), strict=True))
    test = torch.tensor([int(line) for line in parts.pop("test.index").split()])
    # They name SciPy's old modules.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return _assembled({k: pickle.loads(v, encoding="latin1") for k, v in parts.items()}, test)


def _assembled(parts: dict[str, Any], test: Tensor) -> Citations:
    """The test nodes come last, shuffled. Citeseer has gaps among them, which stay zero."""
    nodes = int(test.max()) + 1

    def joined(others: Any, tested: Any) -> Tensor:
        rows = torch.zeros(nodes, others.shape[1])
        rows[: len(others)], rows[test] = torch.tensor(others), torch.tensor(tested).float()
        return rows

    words = joined(parts["allx"].toarray(), parts["tx"].toarray())
    pairs = {(end, start) for start, ends in parts["graph"].items() for end in ends if end != start}
    node, known = torch.arange(nodes), len(parts["y"])
    return Citations(
        words / words.sum(1, keepdim=True).clamp(min=1),
        joined(parts["ally"], parts["ty"]).argmax(1),
        torch.tensor(sorted(pairs)).T.flip(0),
        train_mask=node < known,
        val_mask=(node >= known) & (node < known + 500),
        test_mask=torch.isin(node, test),
    )


def generated() -> Citations:
    generator, node = torch.Generator().manual_seed(0), torch.arange(60)
    x = torch.eye(3)[node % 3] + torch.rand(60, 3, generator=generator)
    masks = (node // 15 == part for part in range(3))
    return Citations(x, node % 3, torch.stack([node, (node + 3) % 60]), *masks)
