"""The ``torch.optim.Optimizer`` contract, kept on behalf of another optimizer."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import wraps
from operator import attrgetter
from typing import Any, cast

from torch.optim import Optimizer

from retroopt._torch_internals import OPTIMIZER_HOOKS

# These trainers save the optimizer inside their proxy, so the past would be lost.
_TRAINER_PROXIES = {
    "AcceleratedOptimizer": "Wrap first, and pass the wrapper to accelerator.prepare()",
    "LightningOptimizer": "Wrap in configure_optimizers()",
}


class OptimizerProxy(Optimizer):
    """An optimizer whose groups, state and other public attributes are those of ``base``.

    Private ones are not passed on. A fused optimizer's promise to unscale gradients itself, for
    one, would be believed by ``GradScaler`` and never kept.
    """

    base: Optimizer

    # Lightning knows an optimizer by a protocol, whose check does not ask __getattr__.
    param_groups: Any = property(attrgetter("base.param_groups"))
    state: Any = property(attrgetter("base.state"))
    defaults: Any = property(attrgetter("base.defaults"))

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
        OptimizerProxy.__setstate__(self, {"base": optimizer})

    def _owner_of(self, name: str) -> object:
        """The object that holds a public attribute, other than the class's own."""
        return self.base if hasattr(self.base, name) else None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "base" or (owner := self._owner_of(name)) is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(owner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "base":
            raise AttributeError("base is fixed at construction. Wrap the new optimizer anew.")
        is_own = name.startswith("_") or callable(getattr(type(self), name, None))
        if is_own or (owner := self._owner_of(name)) is None:
            super().__setattr__(name, value)
        else:
            setattr(owner, name, value)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """``set_to_none`` is by default as for the wrapped optimizer."""
        self.base.zero_grad() if set_to_none is None else self.base.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.base.add_param_group(param_group)

    def train(self) -> None:
        """Passed on to optimizers that have modes, such as schedule-free ones."""
        getattr(self.base, "train", lambda: None)()

    def eval(self) -> None:
        getattr(self.base, "eval", lambda: None)()

    def state_dict(self) -> dict[str, Any]:
        for hook in _hooks(self, "state_dict", "pre"):
            hook(self)
        state = self._save()
        for hook in _hooks(self, "state_dict", "post"):
            state = hook(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not isinstance(state_dict, dict):
            raise TypeError(
                f"state_dict must be a dict from state_dict(), got {type(state_dict).__name__}."
            )
        state = state_dict.copy()
        for hook in _hooks(self, "load_state_dict", "pre"):
            state = hook(self, state) or state
        self._load(state)
        for hook in _hooks(self, "load_state_dict", "post"):
            hook(self)

    def _save(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        # As in torch, a copy has no hooks. A scheduler's patch would step the original.
        return {k: v for k, v in vars(self).items() if k not in ("step", *OPTIMIZER_HOOKS.values())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: OrderedDict() for name in OPTIMIZER_HOOKS.values()} | state)


def with_step_hooks[Step: Callable[..., Any]](step: Step) -> Step:
    """Run the proxy's own step hooks. Global ones fire when the wrapped optimizer steps."""

    @wraps(step)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        for hook in _hooks(args[0], "step", "pre"):
            args, kwargs = hook(args[0], args, kwargs) or (args, kwargs)
        result = step(*args, **kwargs)
        for hook in _hooks(args[0], "step", "post"):
            hook(args[0], args, kwargs)
        return result

    return cast(Step, hooked)


def _hooks(optimizer: Optimizer, event: str, moment: str) -> Iterable[Callable[..., Any]]:
    return cast(Iterable[Any], getattr(optimizer, OPTIMIZER_HOOKS[event, moment]).values())
