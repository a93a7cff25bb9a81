"""Fine-tune DistilGPT2 with LoRA. The past model is a copy of the adapters alone."""

import tempfile
from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from retroopt import DistillWrapper
from retroopt.transformers import LookBackTrainer

torch.manual_seed(0)
name = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(name)
lora = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, lora_alpha=32)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora)
texts = [f"Step {n} looks back at step {n - 1}." for n in range(1, 49)]
data = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts).input_ids]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        save_strategy="no",
        report_to="none",
    )
    wrap = partial(DistillWrapper, decay=0.8)
    trainer = LookBackTrainer(model, arguments, train_dataset=data, wrap=wrap)
    before = trainer.evaluate(data)["eval_loss"]
    trainer.train()
    after = trainer.evaluate(data)["eval_loss"]
snapshot = trainer.wrapper.state_dict()["param_groups"][0]["retroopt"]["past"]["tensors"]
print(f"snapshot: {sum(tensor.numel() for tensor in snapshot.values())} values")
print(f"loss: {before:.2f} to {after:.2f}")
