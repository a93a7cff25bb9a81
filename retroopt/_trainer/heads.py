"""Find a model's predictions and their targets, for each kind of head that is known."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from retroopt._replay.layout import unwrap
from retroopt._terms.task import IGNORE_INDEX, Activation

Kind = Literal["sample", "token", "language"]

# For each kind, the ends of its classes' names, and Transformers' lists of those named otherwise.
_KINDS: dict[Kind, dict[str, str]] = {
    "sample": {
        "ForSequenceClassification": "SEQUENCE_CLASSIFICATION",
        "ForImageClassification": "IMAGE_CLASSIFICATION",
    },
    "token": {"ForTokenClassification": "TOKEN_CLASSIFICATION"},
    "language": {
        "ForMaskedLM": "MASKED_LM",
        "ForCausalLM": "CAUSAL_LM",
        "ForSeq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
        "ForSpeechSeq2Seq": "SPEECH_SEQ_2_SEQ",
    },
}
_ACTIVATIONS: dict[str | None, Activation] = {
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
    "regression": "identity",
}


class Head(NamedTuple):
    """What the term compares with its past: the arguments of a wrapper's ``loss``.

    Attributes:
        output: Raw outputs, with the classes in dimension 1.
        target: Class indices, with -100 where a position does not count, or values of the output's
            shape.
        activation: ``"softmax"``, ``"sigmoid"`` or ``"identity"``. Class indices imply softmax.
    """

    output: Tensor
    target: Tensor
    activation: Activation | None = None


def without_adapters(model: nn.Module) -> Any:
    inner: Any = unwrap(model)
    return inner.get_base_model() if hasattr(inner, "get_base_model") else inner


def kind_of(model: nn.Module) -> Kind | None:
    model_class: type = type(without_adapters(model))
    return _kind_of_class(model_class)


def is_decoder_only(model: nn.Module) -> bool:
    """Whether the labels of this language model reach its loss and nothing else."""
    return kind_of(model) == "language" and not _setting(model, "is_encoder_decoder")


def read(model: nn.Module, outputs: Any, inputs: Mapping[str, Any], *, shifts: bool) -> Head:
    """``shifts`` says that the task loss scores each position against the next one's label."""
    if (kind := kind_of(model)) is None:
        raise _unknown(model, "has a head that the trainer does not know")
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
    if not isinstance(logits, Tensor):
        raise _unknown(model, "returned no logits by name, as with return_dict=False or Liger")
    if not isinstance(labels := inputs.get("labels"), Tensor):
        raise _unknown(model, "got a batch without 'labels'")
    if kind == "language":
        if inputs.get("shift_labels") is not None:
            labels = inputs["shift_labels"]
        else:
            prompt = logits.shape[1] - labels.shape[1]  # Prompt tuning puts tokens in front.
            if shifts or prompt > 0:
                labels = F.pad(labels, (prompt - 1, 1), value=IGNORE_INDEX)
    output, labels = logits.flatten(0, -2), labels.to(logits.device)
    target = labels.reshape_as(output) if labels.numel() == output.numel() else labels.flatten()
    if kind != "sample":
        return Head(output, target, "softmax")
    # A model's own loss has set the problem type by now. Another loss may mean anything.
    return Head(output, target, _ACTIVATIONS.get(_setting(model, "problem_type")))


def _setting(model: nn.Module, name: str) -> Any:
    """None for a plain ``nn.Module``, which has no config."""
    return getattr(getattr(without_adapters(model), "config", None), name, None)


@cache
def _kind_of_class(model_class: type) -> Kind | None:
    for name in (parent.__name__ for parent in model_class.__mro__):
        for kind, tasks in _KINDS.items():
            if any(name.endswith(end) or name in _listed(task) for end, task in tasks.items()):
                return kind
    return None


def _listed(task: str) -> set[str]:
    entries = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values()
    return {name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)}


def _unknown(model: nn.Module, cause: str) -> TypeError:
    return TypeError(
        f"{type(without_adapters(model)).__name__} {cause}. Override the trainer's "
        "read_head(outputs, inputs), and return Head(output, target, activation)."
    )
