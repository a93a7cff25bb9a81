"""The ``torch.optim.Optimizer`` contract, kept on behalf of another optimizer."""

from collections import OrderedDict
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch.optim import Optimizer

Step = TypeVar("Step", bound=Callable[..., Any])

_HOOKS = tuple(
    f"_optimizer_{event}_{moment}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for moment in ("pre", "post")
)
# These skip steps where nobody outside can see it, and the clock would count those.
_TRAINER_PROXIES = {
    "AcceleratedOptimizer": "Wrap first, and pass the wrapper to accelerator.prepare()",
    "LightningOptimizer": "Wrap in configure_optimizers()",
}


def _of_base(name: str) -> Any:
    # Looked up at each use, because load_state_dict replaces these objects.
    return property(
        lambda self: getattr(self.base, name),
        lambda self, value: setattr(self.base, name, value),
        doc=f"The wrapped optimizer's ``{name}``.",
    )


class OptimizerProxy(Optimizer):
    """An optimizer whose groups and state are another's.

    Other attributes are not passed on. A fused optimizer's promise to unscale gradients itself, for
    one, would be believed by ``GradScaler`` and never kept.
    """

    param_groups = _of_base("param_groups")
    state = _of_base("state")
    defaults = _of_base("defaults")

    def __init__(self, optimizer: Optimizer) -> None:
        # Optimizer.__init__ would make a second set of groups, and fire global hooks twice.
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer instance, got {optimizer!r:.80}. "
                "The optimizer comes first and the model second."
            )
        for kind in type(optimizer).__mro__:
            if remedy := _TRAINER_PROXIES.get(kind.__name__):
                raise TypeError(f"optimizer is a trainer's {kind.__name__}. {remedy}.")
        self.__setstate__({"base": optimizer})

    base: Optimizer
    """The wrapped optimizer."""

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """``set_to_none`` is by default as for the wrapped optimizer."""
        self.base.zero_grad() if set_to_none is None else self.base.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.base.add_param_group(param_group)

    def train(self) -> None:
        """Passed on to optimizers that have modes, such as schedule-free ones."""
        if hasattr(self.base, "train"):
            self.base.train()

    def eval(self) -> None:
        """Passed on to optimizers that have modes, such as schedule-free ones."""
        if hasattr(self.base, "eval"):
            self.base.eval()

    def state_dict(self) -> dict[str, Any]:
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        state = self._save()
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state = post_hook(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not isinstance(state_dict, dict):
            raise TypeError(
                f"state_dict must be a dict from state_dict(), got {type(state_dict).__name__}."
            )
        state = state_dict.copy()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state = pre_hook(self, state) or state
        self._load(state)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _save(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        # As in torch, a copy has no hooks. A scheduler's patch would step the original.
        return {k: v for k, v in vars(self).items() if k != "step" and k not in _HOOKS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: OrderedDict() for name in _HOOKS} | state)


def with_step_hooks(step: Step) -> Step:
    """Run the proxy's own step hooks. Global ones fire when the wrapped optimizer steps."""

    @wraps(step)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        self = args[0]
        for pre_hook in self._optimizer_step_pre_hooks.values():
            args, kwargs = pre_hook(self, args, kwargs) or (args, kwargs)
        result = step(*args, **kwargs)
        for post_hook in self._optimizer_step_post_hooks.values():
            post_hook(self, args, kwargs)
        return result

    return cast(Step, hooked)
