"""What ``RetroWrapper`` and ``DistillWrapper`` share: the options that choose a source."""

from typing import Any, Literal, cast

from retroopt._sources.classes import ClassMemory
from retroopt._sources.memory import Memory
from retroopt._sources.snapshot import PastMode, Snapshot
from retroopt._sources.source import Source
from retroopt._wrappers.core import PastWrapper


class Preset(PastWrapper):
    @property
    def past_mode(self) -> PastMode:
        return cast(PastMode, self._source.settings.get("past_mode", "eval"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_settings" in state:
            from retroopt._past import migrate

            migrate(self, state)
        else:
            super().__setstate__(state)


def source_for(
    memory: int | Literal["classes"] | None,
    period: int | None,
    decay: float | None,
    past_mode: PastMode,
    compile: bool,
    memory_device: Any,
    process_group: Any,
) -> Source:
    if memory is None:
        for name, value in (("memory_device", memory_device), ("process_group", process_group)):
            if value is not None:
                raise no_effect(name, value, with_memory=False)
        return Snapshot(period=period, decay=decay, past_mode=past_mode, compile=compile)
    for name, value, default in (("compile", compile, False), ("past_mode", past_mode, "eval")):
        if value != default:
            raise no_effect(name, value, with_memory=True)
    if isinstance(memory, str):
        if memory != "classes":
            raise ValueError(f"memory must be 'classes' or the number of samples, got {memory!r}.")
        if memory_device is not None:
            raise ValueError("memory_device is for a memory of samples. Leave it out.")
        return ClassMemory(decay=decay, process_group=process_group)
    return Memory(memory=memory, decay=decay, device=memory_device, process_group=process_group)


def no_effect(name: str, value: object, *, with_memory: bool) -> ValueError:
    situation = "with memory=, which runs no past model" if with_memory else "without memory="
    return ValueError(f"{name}={value!r} has no effect {situation}. Leave it out.")
