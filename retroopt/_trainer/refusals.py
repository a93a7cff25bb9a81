"""The Trainer's set-ups in which a wrapper would be bypassed, or see only a part of the work."""

from transformers import Trainer


def refuse_unsupported(trainer: Trainer) -> None:
    layout = trainer.accelerator.parallelism_config
    split = layout is not None and layout.non_data_parallel_size > 1
    sharded = getattr(trainer, "is_distributed_loading_by_transformers", False)
    found = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "a model or sequence that is split over processes": split or sharded,
        "LOMO, which updates the weights in the backward pass": "lomo" in trainer.args.optim,
    }
    for name, used in found.items():
        if used:
            raise ValueError(
                f"wrap= and averaged= do not work with {name}. Train without it, in one "
                "process or under DDP. For FSDP2, use the wrapper in a loop of your own."
            )
