"""The Trainer's set-ups in which a wrapper would be bypassed, or see only a part of the work."""

from transformers import Trainer


def refuse_unsupported(trainer: Trainer) -> None:
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    split = getattr(layout, "non_data_parallel_size", 1) > 1
    sharded = getattr(trainer, "is_distributed_loading_by_transformers", False)
    found = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "a model or sequence that is split over processes": split or sharded,
        "use_legacy_prediction_loop": getattr(trainer.args, "use_legacy_prediction_loop", False),
        "LOMO, which updates the weights in the backward pass": "lomo" in trainer.args.optim,
    }
    for name, used in found.items():
        if used:
            raise ValueError(
                f"wrap= and averaged= do not work with {name}. Train without it, in one "
                "process or under DDP. For FSDP2, use the wrapper in a loop of your own."
            )
