"""The names that key a model's tensors: recorded ones, under a prefix, and through aliases."""

import fnmatch
from collections.abc import Collection, Mapping, Sequence

from torch.nn import Module

from shardinit import _rules
from shardinit.torch._model import _megatron, _slots
from shardinit.torch._model._slots import join
from shardinit.torch._record._identities import Recording
from shardinit.torch._tape._steps import Label


def root_path(model: Module, prefix: str) -> str:
    """Without a prefix, a part of a recorded model still knows where it was in the whole."""
    if prefix:
        return prefix
    for path, module in _slots.modules(model, only_wrappers=True):
        if not path and (record := _slots.record_of(module)) is not None:
            return record.path
    return ""


class Names:
    """A tensor has its recorded name, or with a prefix or after a clash, its present path."""

    def __init__(
        self, named: Sequence[tuple[str, Module]], aliases: Mapping[str, str], prefix: str
    ) -> None:
        self.named, self._aliases, self._prefix = named, aliases, prefix
        records = filter(None, (_slots.record_of(module) for _, module in named))
        self._recordings = list(dict.fromkeys(record.recording for record in records))
        self._paths: dict[tuple[Recording, str], str] = {}
        if prefix:
            self.follow_paths()
            return
        self._renaming = _megatron.renaming_of(named)
        for renaming in filter(None, (recording.renaming for recording in self._recordings)):
            self._renaming |= renaming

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
        whole = self._renaming.whole_name(name)
        return self._aliases.get(whole, whole)

    def check_known(self, name: str) -> None:
        """Raises if other ranks have other values under this name, and it has no alias."""
        if (unnamed := self._renaming.unknown.get(name)) is None:
            return
        whole = self._renaming.whole_name(name)
        if self.alias(name) == whole and not (unnamed.is_first and whole in self._aliases):
            raise ValueError(
                f"{whole!r} belongs to {unnamed.holder}, and other ranks give that name to other "
                "weights, which would be equal: give it an alias with its name in the model of one "
                "process, or say which part it is with shardinit.torch.mark_shard"
            )

    def of_label(self, label: Label) -> str:
        if label.recording is None:
            return label.name
        return self.alias(self.unaliased(label.recording, label.name))

    def is_for_another_stage(self, pattern: str, here: Collection[str]) -> bool:
        """Whether a pattern that has found nothing here may be meant for another part of the model.

        A part of a recorded model knows the names of the whole. One that was built alone does not,
        and can tell only that a pattern is meant for itself.
        """
        if _megatron.may_lie_on_other_ranks(pattern, self.named):
            return True
        record = _slots.record_of(self.named[0][1])
        if self._prefix and not (record and record.path):
            is_ours = fnmatch.filter(here, join(self._prefix, pattern))
            return not is_ours and not pattern.startswith(f"{self._prefix}.")
        recorded = ((owner, name) for owner in self._recordings for name in owner.names)
        whole = {self._renaming.whole_name(self.unaliased(*pair)) for pair in recorded}
        return bool(fnmatch.filter({*whole, *map(self.alias, whole)}.difference(here), pattern))

    def check_aliases(self, known: Mapping[str, str]) -> None:
        """`known` has each name that a tensor goes by, and the one that keys it."""
        whole_name = self._renaming.whole_name
        if local := [name for name in self._aliases if name in known and whole_name(name) != name]:
            raise ValueError(
                f"the aliases for {_rules.listed(local, 3)} may go by this rank's own numbers. "
                "Megatron's tensors have their names in the whole model already, so remove them, "
                "or pass them only to the stage that has those tensors"
            )
        known = {whole_name(name): keyed for name, keyed in known.items() if self._aliases}
        unused = [name for name, alias in self._aliases.items() if known.get(name) != alias]
        if misspelt := [n for n in unused if n in known or not self.is_for_another_stage(n, known)]:
            raise ValueError(
                f"unused aliases: {_rules.listed(misspelt)}. They name no tensor: use the names "
                "that plan prints without them, where a tied tensor has only its first name"
            )
