"""The trainer supplies each sample's index, whatever the data set, collator and sampler."""

from functools import partial

import datasets
import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader, IterableDataset

from retroopt import LabelAudit
from retroopt.transformers import LookBackTrainer
from tests import helpers as h
from tests.trainer import tasks as t
from tests.trainer.tasks import CLASSIFY, TASKS

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENIZER = tf.PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.WordLevel({str(n): n for n in range(t.WORDS)}, "0")),
    pad_token="0",
    mask_token="1",
    model_input_names=["input_ids", "attention_mask"],
)
RAGGED = [tokens[: 3 + i % 4].tolist() for i, tokens in enumerate(t.TOKENS)]
ROWS = [
    {"input_ids": tokens, "label": int(label), "text": "unused"}
    for tokens, label in zip(RAGGED, t.LABELS, strict=True)
]
BY_LENGTH = {"train_sampling_strategy": "group_by_length"}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(CLASSIFY.rows())


class OwnLoader(LookBackTrainer):
    def get_train_dataloader(self):
        rows = [{"input_ids": row["input_ids"], "label": row["label"]} for row in ROWS]
        return DataLoader(rows, 4, shuffle=True, collate_fn=self.data_collator)


@pytest.mark.parametrize(
    ("make", "settings", "base"),
    [
        (list, {}, LookBackTrainer),
        (list, {"dataloader_num_workers": 1}, LookBackTrainer),
        (list, {}, OwnLoader),
        (datasets.Dataset.from_list, {}, LookBackTrainer),
        (datasets.Dataset.from_list, BY_LENGTH, LookBackTrainer),
    ],
    ids=["list", "workers", "own loader", "datasets", "grouped by length"],
)
def test_indices_are_right_with_shuffling_padding_and_resume(make, settings, base, tmp_path):
    step = 3 if settings is BY_LENGTH else 4  # The Trainer cannot redraw that order in mid-epoch.
    settings = settings | {"save_strategy": "steps", "save_steps": step}
    options = {"train_dataset": make(ROWS), "processing_class": TOKENIZER, "audit": True}
    build = partial(t.trainer, CLASSIFY, tmp_path, "distill-memory", settings, base, **options)
    trainer = build()
    trainer.train()
    result = trainer.audit.compute()
    assert torch.equal(result.labels, t.LABELS)
    assert (result.visits == 2).all()
    assert (t.logged(trainer, "term") > 0).tolist() == [False] * 3 + [True] * 3
    assert "retroopt_index" not in next(iter(trainer.get_train_dataloader()))
    if base is LookBackTrainer:
        resumed = build()
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        h.assert_same(resumed.model, trainer.model, 0)
        assert torch.equal(resumed.audit.compute().score, result.score)


@pytest.mark.parametrize(
    ("name", "collator", "labels"),
    [
        ("masked", partial(tf.DataCollatorForLanguageModeling, mlm_probability=0.7), None),
        ("causal", partial(tf.DataCollatorForLanguageModeling, mlm=False), None),
        ("tokens", tf.DataCollatorForTokenClassification, lambda ids: [n % 3 for n in ids]),
        ("seq2seq", tf.DataCollatorForSeq2Seq, lambda ids: ids[1:]),
    ],
)
def test_the_usual_collators(name, collator, labels, tmp_path):
    rows = [{"input_ids": ids} | ({"labels": labels(ids)} if labels else {}) for ids in RAGGED]
    options = {"train_dataset": rows, "data_collator": collator(TOKENIZER)}
    plain, ours = (
        t.trainer(TASKS[name], tmp_path, kind, {"max_steps": 3}, **options)
        for kind in (None, "distill")
    )
    for trainer in (plain, ours):
        tf.set_seed(0)
        trainer.train()
    # The term begins after one step, so two steps' losses are those of the same weights.
    assert torch.equal(t.logged(ours, "loss")[:2], t.logged(plain, "loss")[:2])
    assert t.logged(ours, "term")[-1] > 0


def test_a_stream_trains_where_no_index_is_needed(tmp_path):
    from_stream = t.trainer(CLASSIFY, tmp_path, "class-memory", train_dataset=Stream())
    from_list = t.trainer(CLASSIFY, tmp_path, "class-memory")
    from_stream.train(), from_list.train()
    h.assert_same(from_stream.model, from_list.model, 0)


def sorting(rows):
    return tf.default_data_collator(sorted(rows, key=lambda row: -row["labels"]))


@pytest.mark.parametrize(
    "data",
    [
        {"train_dataset": Stream()},
        {"data_collator": sorting},
        {"data_collator": lambda rows: tf.default_data_collator(rows[1:])},
    ],
    ids=["stream", "sorted", "dropped"],
)
@pytest.mark.parametrize(
    "need", [{"kind": "distill-memory"}, {"audit": True}, {"audit": LabelAudit(t.SAMPLES)}]
)
def test_lost_positions_are_refused(data, need, tmp_path):
    with pytest.raises(ValueError, match="position in train_dataset"):
        t.trainer(CLASSIFY, tmp_path, **data, **need).train()
