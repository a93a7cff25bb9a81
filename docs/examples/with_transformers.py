"""The Transformers Trainer: fine-tune DistilGPT2 with LoRA. Only the adapters are copied."""

import tempfile

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from retroopt import DistillWrapper


class LookBackTrainer(Trainer):
    """For causal language models. Pass the wrapper as ``optimizers=(wrapper, None)``."""

    def __init__(self, *args, optimizers, **kwargs):
        super().__init__(*args, optimizers=optimizers, **kwargs)
        self.wrapper = optimizers[0]  # self.optimizer becomes Accelerate's proxy.

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if model.training:
            features = {name: value for name, value in inputs.items() if name != "labels"}
            next_tokens = F.pad(inputs["labels"][:, 1:], (0, 1), value=-100).flatten()
            # The task loss is divided by the tokens of the whole step, so the term must be too.
            term = self.wrapper.loss(
                outputs.logits.flatten(0, 1),
                next_tokens,
                lambda net: net(**features).logits.flatten(0, 1),
                reduction="mean" if num_items_in_batch is None else "sum",
            )
            if num_items_in_batch is not None:
                ranks = self.args.world_size if self.args.average_tokens_across_devices else 1
                term = term * ranks / num_items_in_batch
            loss = loss + term
        return (loss, outputs) if return_outputs else loss


if __name__ == "__main__":
    torch.manual_seed(0)
    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    lora = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, lora_alpha=32)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora)
    texts = [f"Step {n} looks back at step {n - 1}." for n in range(1, 49)]
    data = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts).input_ids]

    wrapper = DistillWrapper(torch.optim.AdamW(model.parameters(), lr=3e-3), model, decay=0.8)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            num_train_epochs=2,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            save_strategy="no",
            report_to="none",
        )
        trainer = LookBackTrainer(model, arguments, train_dataset=data, optimizers=(wrapper, None))
        before = trainer.evaluate(data)["eval_loss"]
        trainer.train()
        after = trainer.evaluate(data)["eval_loss"]
    snapshot = wrapper.state_dict()["param_groups"][0]["retroopt"]["past"]["tensors"]
    print(f"snapshot: {sum(tensor.numel() for tensor in snapshot.values())} values")
    print(f"loss: {before:.2f} to {after:.2f}")
