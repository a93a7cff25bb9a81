"""What a model sets up from its weights in eval mode, and so must set up anew for other weights."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from retroopt import _torch_internals as internals
from retroopt._replay import randomness, sharding
from retroopt._replay.audit import RunAgain
from retroopt._replay.crawl import ATOMS, reachable
from retroopt._replay.journal import Journal
from retroopt._replay.replay import Replay

Attribute = tuple[nn.Module, str]
Blanks = dict[Attribute, Any]
"""Attributes, each with its value before it was set."""
Pass = Callable[[bool, nn.Module], object]
"""Runs the closure on a module, in training mode or not."""

_ABSENT = ...  # Unlike object(), its copy is itself.
_CONTAINERS = (dict, list, OrderedDict, defaultdict)
_KEYS = ATOMS - {type(None)}
_RWKV_FLAG = "layers_are_rescaled"


class EvalState:
    def __init__(self) -> None:
        self.blanks: Blanks = {}
        """What only a pass in eval mode sets."""
        self._caches: set[Attribute] = set()
        """The part of it that later passes read again, until one in training mode clears it."""
        self.weight_flags: set[Attribute] = set()
        """Where one of these is True, the model has changed its weights for eval mode."""
        self._at_first: dict[nn.Module, dict[str, Any]] = {}
        """Each module's attributes, with True for those that were never seen blank."""

    def follow(self, modules: list[nn.Module]) -> None:
        self._at_first = {m: self._at_first.get(m) or dict.fromkeys(vars(m), True) for m in modules}
        self.notice_blanks()
        self.blanks = {a: blank for a, blank in self.blanks.items() if a[0] in self._at_first}
        self._caches &= self.blanks.keys()
        self.weight_flags &= self.blanks.keys()
        self.weight_flags |= {(m, _RWKV_FLAG) for m in modules if _is_rescaling_rwkv(m)}

    def notice_blanks(self) -> None:
        """Not only at first, since a model may have been evaluated before it was wrapped."""
        for module, at_first in self._at_first.items():
            at_first |= {name: copy(v) for name, v in vars(module).items() if _is_blank(v)}

    def newly_set(self) -> Blanks:
        """The attributes that were blank or absent at first and are not now."""
        return {
            (module, name): blank
            for module, at_first in self._at_first.items()
            for name in vars(module).keys() - internals.OWN_ATTRIBUTES
            if (blank := at_first.get(name, _ABSENT)) is not True
            and not _is_blank(vars(module)[name])
        }

    def learn(self, replay: Replay, run: Pass, candidates: Blanks) -> None:
        def set_by(train: bool, net: nn.Module) -> set[Attribute]:
            for module in self._at_first:
                vars(module)["training"] = train
            run(train, net)
            return self.newly_set().keys() & candidates

        def caches(net: nn.Module) -> Blanks:
            """With the lengths and keys that go with them."""
            set_by(True, net)
            trained = _plain_values(owners := {module for module, _ in found})
            first = {attribute: _contents(attribute) for attribute in set_by(False, net)}
            kept = {a for a in set_by(False, net) & first.keys() if first[a][0] == _contents(a)[0]}
            moved = trained - _plain_values(owners)
            cleared = {a: found[a] for a in (kept - set_by(True, net)) & found.keys()}
            return dict(moved & _plain_values({module for module, _ in cleared})) | cleared

        def leave_weights_alone(net: nn.Module) -> set[Attribute]:
            before = _checksums(net)
            return set(found) if set_by(False, net) and _checksums(net) == before else set()

        in_eval = _probe(replay, partial(set_by, False), False, candidates)
        in_train = _probe(replay, partial(set_by, True), True, candidates) if in_eval else ()
        if found := {a: candidates[a] for a in in_eval if a not in in_train}:
            self.blanks |= found
            cleared = dict(_probe(replay, caches, False, found))
            # If it changes frozen weights, then these may be what it needs to undo that.
            if not replay.writes_frozen_weights():
                self.blanks |= cleared
                self._caches |= cleared.keys()
            self.weight_flags |= found.keys() - _probe(replay, leave_weights_alone, False, found)

    @contextmanager
    def caches_set_aside(self) -> Iterator[None]:
        """Inside, the live model builds new ones, from the weights that it has there."""
        live = {(module, name): vars(module).get(name, _ABSENT) for module, name in self._caches}
        for attribute in live:
            _assign(attribute, copy(self.blanks[attribute]))
        try:
            yield
        finally:
            # A flag or a key may vouch for a tensor elsewhere, which the block has rebuilt.
            doubtful = {module for (module, _), x in live.items() if type(x) in _KEYS}
            live |= {a: copy(self.blanks[a]) for a in live if a[0] in doubtful}
            for attribute, value in live.items():
                _assign(attribute, value)

    def refuse_changed_weights(self) -> None:
        for module, name in self.weight_flags:
            if vars(module).get(name) is True:
                raise RuntimeError(
                    f"{type(module).__name__}.{name} shows that the model has changed its weights "
                    "for eval mode, so they cannot serve the past. Run it in training mode first."
                )


def blank_out(blanks: Mapping[Attribute, Any], journal: Journal) -> None:
    for (module, name), blank in blanks.items():
        if type(blank) in _CONTAINERS and type(own := vars(module).get(name)) is type(blank):
            journal.keep(own, whole=True)  # A hook may share it, so it must stay the same.
            vars(module)[name].clear()
        else:
            _assign((module, name), copy(blank))


def _assign(attribute: Attribute, value: object) -> None:
    module, name = attribute
    if value is _ABSENT:
        vars(module).pop(name, None)
    else:
        vars(module)[name] = value


def _probe(replay: Replay, body: Callable[[nn.Module], Any], train: bool, blanks: Blanks) -> Any:
    """The attributes that ``body`` finds in a pass that starts with these ones blank."""
    prepare = partial(blank_out, blanks)
    while True:
        try:
            return replay.run(body, train, prepare=prepare, streams=randomness.GLOBAL)
        except RunAgain:
            continue
        except Exception:  # It needs one of them, or cannot run in this mode.
            return set()


def _contents(attribute: Attribute) -> tuple[list[object], list[object]]:
    """Marks that change if anything in it does, and its parts, to keep their ids in use."""
    value = vars(attribute[0])[attribute[1]]
    parts = [value, *reachable([value], objects=1)]
    sizes = [len(x) for x in parts if isinstance(x, list | dict)]
    versions = [internals.version(x) for x in parts if isinstance(x, Tensor)]
    return [*map(id, parts), *sizes, *versions], parts


def _plain_values(modules: set[nn.Module]) -> set[tuple[Attribute, object]]:
    names = ((m, name) for m in modules for name in vars(m).keys() - internals.OWN_ATTRIBUTES)
    return {((m, name), vars(m)[name]) for m, name in names if type(vars(m)[name]) in ATOMS}


def _is_rescaling_rwkv(module: nn.Module) -> bool:
    """Known beforehand, since plain averaging runs no pass that could find it."""
    own = vars(module)
    return _RWKV_FLAG in own and getattr(own.get("config"), "rescale_every", 1) > 0


def _checksums(net: nn.Module) -> list[float]:
    plain = (p for p in map(sharding.local, net.parameters()) if type(p) in (Tensor, nn.Parameter))
    return [p.sum(dtype=torch.float32).item() for p in plain]


def _is_blank(value: object) -> bool:
    return value is None or value is False or (type(value) in _CONTAINERS and not value)
