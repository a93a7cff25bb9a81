"""What a model sets up from its weights in eval mode, and so must set up anew for other weights."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from retroopt import _torch_internals as internals
from retroopt._replay import sharding
from retroopt._replay.audit import RunAgain
from retroopt._replay.crawl import has_values, reachable
from retroopt._replay.journal import Journal
from retroopt._replay.replay import Replay

Attribute = tuple[nn.Module, str]
Blanks = dict[Attribute, Any]
"""Attributes, each with its value before it was set."""
Pass = Callable[[bool, nn.Module], object]
"""Runs the closure on a module, in training mode or not."""

_ABSENT = object()


class EvalState:
    def __init__(self) -> None:
        self.blanks: Blanks = {}
        """What only a pass in eval mode sets."""
        self._caches: set[Attribute] = set()
        self._at_first: dict[nn.Module, dict[str, Any]] = {}

    def follow(self, modules: list[nn.Module]) -> None:
        self._at_first = {m: self._at_first.get(m) or _blanks_of(m) for m in modules}
        self.blanks = {a: blank for a, blank in self.blanks.items() if a[0] in self._at_first}
        self._caches &= self.blanks.keys()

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

        in_eval = _probe(replay, partial(set_by, False), False, candidates)
        in_train = _probe(replay, partial(set_by, True), True, candidates) if in_eval else set()
        if found := {attribute: candidates[attribute] for attribute in in_eval - in_train}:
            self.blanks |= found
            self._caches |= _probe(replay, partial(_caches_among, found, run), False, found)

    def drop_caches(self) -> None:
        """From the live model, whose next pass builds them from the weights that it then has."""
        blank_out({attribute: self.blanks[attribute] for attribute in self._caches})

    def refuse_changed_weights(self) -> None:
        for (module, name), blank in self.blanks.items():
            if vars(module).get(name, blank) is True:
                raise RuntimeError(
                    f"{type(module).__name__}.{name} shows that the model has changed its weights "
                    "for eval mode, so they cannot serve the past. Run it in training mode first."
                )


def blank_out(blanks: Mapping[Attribute, Any], journal: Journal | None = None) -> None:
    for (module, name), blank in blanks.items():
        own = vars(module)
        if blank is _ABSENT:
            own.pop(name, None)
        elif type(blank) in (dict, list) and type(own.get(name)) is type(blank):
            if journal:
                journal.keep(own[name], whole=True)
            own[name].clear()  # A hook may share it, so it must stay the same object.
        else:
            own[name] = copy(blank)


def _probe(
    replay: Replay, body: Callable[[nn.Module], set[Attribute]], train: bool, blanks: Blanks
) -> set[Attribute]:
    """What ``body`` finds in a pass that starts with these attributes blank."""
    while True:
        try:
            return set(replay.run(body, train, prepare=partial(blank_out, blanks)))
        except RunAgain:
            continue
        except Exception:  # It needs one of them, or cannot run in this mode.
            return set()


def _caches_among(blanks: Blanks, run: Pass, net: nn.Module) -> set[Attribute]:
    """A second pass leaves a cache as it is, but adds to a record of results, or renews it."""

    def contents_after_a_pass() -> dict[Attribute, list[Any]]:
        run(False, net)
        return {(m, name): reachable([vars(m).get(name)], objects=1) for m, name in blanks}

    def checksums() -> list[float]:
        return [float(sharding.local(p).abs().sum(dtype=torch.float64)) for p in net.parameters()]

    before, first, second = checksums(), contents_after_a_pass(), contents_after_a_pass()
    if checksums() != before:  # Then they may hold what the model needs to undo that change.
        return set()
    kept = {a for a in blanks if list(map(id, first[a])) == list(map(id, second[a]))}
    owners = {module for module, name in kept if any(map(has_values, first[module, name]))}
    return {attribute for attribute in kept if attribute[0] in owners}


def _blanks_of(module: nn.Module) -> dict[str, Any]:
    """Its attributes, with True for those that are not blank."""
    return {name: copy(v) if _is_blank(v) else True for name, v in vars(module).items()}


def _is_blank(value: object) -> bool:
    return value is None or value is False or (type(value) in (dict, list) and not value)
