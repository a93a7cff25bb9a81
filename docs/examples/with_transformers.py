"""Fine-tune MiniLM on Banking77, plainly and with the class memory, and audit its labels.

Needs retroopt's transformers extra and the datasets package. Banking77 (Casanueva et al., 2020,
CC BY 4.0) has 10,003 banking queries to train on, in 77 intents.
"""

import argparse
import tempfile
from functools import partial

from datasets import load_dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments

from retroopt import DistillWrapper
from retroopt.transformers import LookBackTrainer

PUBLISHER = (
    "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/"
    "57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data"
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default=PUBLISHER, help="a folder with train.csv and test.csv")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--samples", type=int, help="train on this many, drawn at random")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--page", default="banking77-audit.html")
options = parser.parse_args()

files = {part: f"{options.data}/{part}.csv" for part in ("train", "test")}
data = load_dataset("csv", data_files=files)
intents = sorted(set(data["train"]["category"]))
tokenizer = AutoTokenizer.from_pretrained(options.model)
data = data.map(
    lambda row: {**tokenizer(row["text"], truncation=True), "label": intents.index(row["category"])}
)
train = data["train"]
if options.samples:
    train = train.shuffle(options.seed).take(options.samples)


def new_model():
    names = dict(enumerate(intents))
    return AutoModelForSequenceClassification.from_pretrained(options.model, id2label=names)


def fine_tune(name, **look_back):
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=options.epochs,
            per_device_train_batch_size=32,
            train_sampling_strategy="group_by_length",
            learning_rate=3e-4,
            warmup_steps=0.1,
            seed=options.seed,
            save_strategy="no",
            report_to="none",
        )
        trainer = LookBackTrainer(
            model_init=new_model,
            args=arguments,
            train_dataset=train,
            processing_class=tokenizer,
            **look_back,
        )
        trainer.train()
        test = trainer.predict(data["test"])
    return trainer, f"{name} accuracy: {(test.predictions.argmax(1) == test.label_ids).mean():.4f}"


_, plain = fine_tune("plain")
trainer, ours = fine_tune(
    "class memory", wrap=partial(DistillWrapper, memory="classes"), audit=True
)
result = trainer.audit.compute()
result.to_html(options.page, show=lambda i: train[i]["text"], title="Banking77")
print(result, plain, ours, f"The audit is in {options.page}.", sep="\n")
