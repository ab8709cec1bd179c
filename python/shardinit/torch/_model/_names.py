"""The names that key a model's tensors: recorded ones, under a prefix, and through aliases."""

import weakref
from collections.abc import Mapping, Sequence

from torch.nn import Module

from shardinit import _rules
from shardinit._warnings import ShardingWarning, UnusedRuleWarning, warn
from shardinit.torch._model import _megatron, _slots
from shardinit.torch._model._megatron import Renaming
from shardinit.torch._model._slots import join
from shardinit.torch._record._recorded import Recording
from shardinit.torch._tape._steps import Label

_renamings: "weakref.WeakKeyDictionary[Recording, Renaming]" = weakref.WeakKeyDictionary()


def remember_renaming(recording: Recording, named: Sequence[tuple[str, Module]]) -> None:
    """A part of a model that is materialized alone cannot see the layer that it lies in."""
    if (renaming := _megatron.renaming_of(named)) != Renaming():
        _renamings[recording] = renaming


def root_path(model: Module, prefix: str) -> str:
    """Without a prefix, a part of a recorded model still knows where it was in the whole."""
    if prefix:
        return prefix
    for path, module in _slots.modules(model, only_wrappers=True):
        if not path and (record := _slots.record_of(module)) is not None:
            return record.path
    return ""


class Names:
    """A recorded name stands, unless a prefix or a clash makes it follow its module's path."""

    def __init__(
        self, named: Sequence[tuple[str, Module]], aliases: Mapping[str, str], follow_paths: bool
    ) -> None:
        self.named, self._aliases = named, aliases
        self._paths: dict[tuple[Recording, str], str] = {}
        if follow_paths:
            self.follow_paths()
            return
        self._renaming = _megatron.renaming_of(named)
        records = filter(None, (_slots.record_of(module) for _, module in named))
        for recording in dict.fromkeys(each.recording for each in records) if _renamings else ():
            self._renaming |= _renamings.get(recording, Renaming())

    def follow_paths(self) -> None:
        self._renaming = _megatron.renaming_of(self.named)
        for path, module in self.named:
            if (record := _slots.record_of(module)) is not None:
                self._paths.setdefault((record.recording, record.path), path)

    def unaliased(self, recording: object, name: str) -> str:
        if not self._paths or not isinstance(recording, Recording):
            return name
        # The outermost module that is still here decides, so dropped layers keep their names.
        parts = name.split(".")
        for depth in range(len(parts)):
            path = self._paths.get((recording, ".".join(parts[:depth])))
            if path is not None:
                return join(path, ".".join(parts[depth:]))
        return name

    def alias(self, name: str) -> str:
        """The name that keys a tensor: the caller's, or else the one that it has in one process."""
        whole, alias = self._renaming.whole_name(name), self._aliases.get(name)
        if alias is not None:
            return whole if self._renaming.is_implied(name, alias) else alias
        # An alias may be given for the whole model's name, unless that is another tensor's here.
        is_taken = whole in self._aliases and self._renaming.whole_name(whole) != whole
        return whole if is_taken else self._aliases.get(whole, whole)

    def check_known(self, name: str) -> None:
        """Raises if other ranks have other values under this name, and it has no alias."""
        holder = self._renaming.unknown.get(name)
        if holder is not None and self.alias(name) == self._renaming.whole_name(name):
            raise ValueError(
                f"{name!r} belongs to {holder}, and other ranks give that name to other weights, "
                "which would be equal: give it an alias with its name in the model of one "
                "process, or say which part it is with shardinit.torch.mark_shard"
            )

    def of_label(self, label: Label) -> str:
        if label.recording is None:
            return label.name
        return self.alias(self.unaliased(label.recording, label.name))

    def check_aliases(self, known: Mapping[str, str]) -> None:
        """`known` has each name that a tensor goes by, and the one that keys it."""
        renaming = self._renaming
        if self._aliases:
            known = {renaming.whole_name(name): each for name, each in known.items()} | dict(known)
        if idle := [name for name in self._aliases if known.get(name) != self.alias(name)]:
            warn(
                UnusedRuleWarning,
                f"unused aliases: {_rules.listed(idle)}. They name no tensor on this rank: use the "
                "names that plan prints, which for a tied tensor is its first one",
            )
        local = [
            name
            for name, alias in self._aliases.items()
            if renaming.lacks_whole_number(name, alias) and not renaming.is_implied(name, alias)
        ]
        if local:
            warn(
                ShardingWarning,
                f"{_rules.listed(local, 3)} have the numbers that Megatron gives layers or experts "
                "on this rank alone, and their aliases lack those of the whole model, so other "
                "ranks may get the same weights: leave those aliases out, or put the whole "
                "model's numbers in them",
            )
