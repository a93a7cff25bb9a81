"""Open wrappers that releases 0.1 and 0.2 pickled whole. Those pickles name this module."""

import sys
from typing import Any

from retroopt._signatures import signature
from retroopt._wrappers import checkpoint

sys.modules.update(
    {f"{__name__}.{name}": sys.modules[__name__] for name in ("snapshot", "memory", "pending")}
)


class Snapshot:
    """It only carries the attributes that were pickled."""


Memory = PendingWrites = _Batch = Snapshot


def migrate(wrapper: Any, state: dict[str, Any]) -> None:
    """Build the wrapper anew, and give it the pickled state as a checkpoint."""
    source, settings = vars(state["_source"]), checkpoint.LATER_SETTINGS | state["_settings"]
    if settings["memory"] is None:
        options = {"compile": source["_compile"]}
        tensors = source["_saved"]
        past = {"taken": source["_taken"], "names": tuple(tensors), "tensors": tensors}
    else:
        options = {"memory_device": source["_device"], "process_group": source["_process_group"]}
        past = {"tables": source["_tables"] or ()}
    taken = signature(type(wrapper)).parameters
    options |= {name: value for name, value in settings.items() if name in taken}
    type(wrapper).__init__(wrapper, state["base"], state["_model"], **options)
    wrapper._source.prepare_load(checkpoint.without_fabric_prefix(past) | {"frozen": {}})()
    wrapper._clock.restart_at(state["_progress"].steps)
