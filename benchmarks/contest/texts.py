"""The contest's problems on text."""

import re
import zlib
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.contest.problems import Problem, place_in_class
from benchmarks.data import labelled_texts, text
from benchmarks.data.labelled_texts import Corpus, Texts
from retroopt._studies.data import Split, Splits

_WORDS, _BUCKETS, _TOKENS = 48, 8192, 32


def utterances(dialogues: Splits) -> Problem:
    """Each turn on its own."""
    turns = (Split(d.inputs[..., 1:], d.labels).take(d.labels != text.PADDING) for d in dialogues)
    return _from_text(Splits(*turns), len(text.EMOTIONS))


def ratings(data: Splits) -> Problem:
    return _from_text(data, data.train.labels.shape[1])


def news(corpus: Corpus) -> Problem:
    """A bag of hashed words. Validation has the crowd's labels too, as a user's would."""

    def hashed(texts: Texts) -> Split:
        words = (re.findall(r"\w+", text.lower())[:_WORDS] for text in texts.texts)
        rows = ([1 + zlib.crc32(word.encode()) % (_BUCKETS - 1) for word in row] for row in words)
        return Split(torch.tensor([row + [0] * (_WORDS - len(row)) for row in rows]), texts.labels)

    def model() -> nn.Module:
        bag = nn.EmbeddingBag(_BUCKETS, 16, padding_idx=0)
        nn.init.normal_(bag.weight, std=0.1)
        return nn.Sequential(bag, nn.Linear(16, len(corpus.classes)))

    return Problem(_with_validation(hashed(corpus.train), hashed(corpus.test)), model)


def pretrained_and_queries(folder: Path) -> tuple[Any, Splits]:
    from transformers import AutoModel, AutoTokenizer

    name, corpus = "sentence-transformers/all-MiniLM-L6-v2", labelled_texts.banking77(folder)
    tokenizer = AutoTokenizer.from_pretrained(name)
    shape = {"max_length": _TOKENS, "padding": "max_length", "truncation": True}
    train, test = (
        Split(torch.tensor(tokenizer(part.texts, **shape).input_ids), part.labels)
        for part in (corpus.train, corpus.test)
    )
    data = _with_validation(train, test)
    thirty_each = data.train.take(place_in_class(data.train.labels) <= 30)
    return AutoModel.from_pretrained(name), data._replace(train=thirty_each)


def generated_queries() -> tuple[Any, Splits]:
    from transformers import BertConfig, BertModel

    sizes: dict[str, Any] = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = torch.randint(1, 20, (24, 6), generator=torch.Generator().manual_seed(0))
    whole = Split(tokens, tokens[:, 0] % 3)
    return BertModel(BertConfig(**sizes)), _with_validation(whole, whole)


def generated_news() -> Corpus:
    labels = torch.arange(24) % 4
    texts = Texts([f"topic{label} word{n}" for n, label in enumerate(labels)], labels, labels)
    return Corpus(texts, texts, list("abcd"))


def intents(source: tuple[Any, Splits]) -> Problem:
    """The encoder's last layer under a new head. What lies below is frozen, so it is run once."""
    encoder, data = source

    @torch.no_grad()
    def encoded(split: Split) -> Split:
        # By length, so that a batch in evaluation holds little padding.
        split = split.take((split.inputs > 0).sum(1).argsort(stable=True))

        def states(tokens: Tensor) -> Tensor:
            output = encoder.eval()(tokens, attention_mask=tokens > 0, output_hidden_states=True)
            return torch.cat([output.hidden_states[-2], tokens[..., None] > 0], 2).half()

        return Split(torch.cat([*map(states, split.inputs.split(250))]), split.labels)

    model = partial(_LastLayer, encoder.encoder.layer[-1], int(data.train.labels.max()) + 1)
    return Problem(Splits(*map(encoded, data)), model)


class _LastLayer(nn.Module):
    """Its inputs are the states of each token, and last a 1 where the token is no padding."""

    def __init__(self, layer: Any, classes: int) -> None:
        super().__init__()
        self.layer = deepcopy(layer).train()
        self.head = nn.Linear(layer.output.dense.out_features, classes)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs[:, : int(inputs[..., -1].sum(1).max())].float()
        states, real = inputs[..., :-1], inputs[..., -1:]
        states = self.layer(states, attention_mask=real.mT[:, None].log())
        logits: Tensor = self.head((states * real).sum(1) / real.sum(1))
        return logits


def _with_validation(train: Split, test: Split) -> Splits:
    """A sixth of the training data, in one fixed shuffle."""
    order = torch.randperm(len(train.labels), generator=torch.Generator().manual_seed(0))
    cut = len(order) // 6
    return Splits(train.take(order[cut:]), train.take(order[:cut]), test)


def _from_text(data: Splits, outputs: int) -> Problem:
    def model(features: int) -> nn.Module:
        hidden = nn.Linear(features, 100), nn.ReLU(), nn.Dropout()
        return nn.Sequential(*hidden, nn.Linear(100, outputs))

    return Problem(data, partial(model, data.train.inputs.shape[1]))
