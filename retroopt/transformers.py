"""The Transformers ``Trainer``, with a wrapper around its optimizer."""

from importlib import import_module

from retroopt._extras import needs_extra

with needs_extra("transformers"):
    import_module("accelerate")
    import_module("transformers")

from retroopt._trainer.heads import Head
from retroopt._trainer.trainer import LookBackMixin, LookBackTrainer

__all__ = ["Head", "LookBackMixin", "LookBackTrainer"]
