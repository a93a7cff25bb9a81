"""Train PyTorch models by looking back at their own past, and measure whether it helps."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from retroopt._audit.audit import LabelAudit
from retroopt._audit.result import AuditResult
from retroopt._compare.arms import DEFAULT_ARMS, RIVAL_ARMS, Arm, Wrap, memory_arms
from retroopt._compare.run import Run, UsageError
from retroopt._data import WithIndex
from retroopt._extras import needs_extra
from retroopt._graph.similarity import graph_laplacian, similarity_graph
from retroopt._graph.smoothness import GraphSmoothnessLoss, graph_smoothness_loss
from retroopt._terms.distillation import distillation_loss
from retroopt._terms.retrospective import retrospective_loss
from retroopt._version import __version__ as __version__
from retroopt._wrappers.distill import DistillWrapper
from retroopt._wrappers.retro import RetroWrapper, ShortPeriodWarning
from retroopt._wrappers.rivals import LabelSmoothing, WeightAverage
from retroopt._wrappers.saved_past import load_past_weights

if TYPE_CHECKING:
    from retroopt._compare.comparison import Comparison as Comparison
    from retroopt._compare.rows import Row as Row
    from retroopt._compare.rows import Verdict as Verdict
    from retroopt._compare.runner import compare as compare
    from retroopt._graph.classifier import EmbeddingClassifier as EmbeddingClassifier

__all__ = [
    "DEFAULT_ARMS",
    "RIVAL_ARMS",
    "Arm",
    "AuditResult",
    "DistillWrapper",
    "GraphSmoothnessLoss",
    "LabelAudit",
    "LabelSmoothing",
    "RetroWrapper",
    "Run",
    "ShortPeriodWarning",
    "UsageError",
    "WeightAverage",
    "WithIndex",
    "Wrap",
    "distillation_loss",
    "graph_laplacian",
    "graph_smoothness_loss",
    "load_past_weights",
    "memory_arms",
    "retrospective_loss",
    "similarity_graph",
]

# Imported at first use, so that the rest needs only torch and NumPy: name -> (module, extra).
_OPTIONAL = {
    "compare": ("retroopt._compare.runner", "compare"),
    "Comparison": ("retroopt._compare.comparison", "compare"),
    "Row": ("retroopt._compare.rows", "compare"),
    "Verdict": ("retroopt._compare.rows", "compare"),
    "EmbeddingClassifier": ("retroopt._graph.classifier", "classifiers"),
}


def __getattr__(name: str) -> Any:
    if name not in _OPTIONAL:
        raise AttributeError(f"module 'retroopt' has no attribute {name!r}")
    module, extra = _OPTIONAL[name]
    with needs_extra(extra):
        return getattr(import_module(module), name)
