"""The names that key a model's tensors: recorded ones, under a prefix, and through aliases."""

from collections.abc import Mapping, Sequence

from torch.nn import Module

from shardinit import _rules
from shardinit._warnings import UnusedRuleWarning, warn
from shardinit.torch._model import _slots
from shardinit.torch._model._slots import join
from shardinit.torch._record._recorded import Recording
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
    """A recorded name stands, unless a prefix or a clash makes it follow its module's path."""

    def __init__(
        self, named: Sequence[tuple[str, Module]], aliases: Mapping[str, str], follow_paths: bool
    ) -> None:
        self._named, self._aliases = named, aliases
        self._paths: dict[tuple[Recording, str], str] = {}
        if follow_paths:
            self.follow_paths()

    def follow_paths(self) -> None:
        for path, module in self._named:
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
        return self._aliases.get(name, name)

    def of_label(self, label: Label) -> str:
        if label.recording is None:
            return label.name
        return self.alias(self.unaliased(label.recording, label.name))

    def check_aliases(self, known: Mapping[str, str]) -> None:
        """`known` has each name that a tensor goes by, and the one that keys it."""
        if idle := [name for name, alias in self._aliases.items() if known.get(name) != alias]:
            warn(
                UnusedRuleWarning,
                f"unused aliases, which are the first name of no tensor here: "
                f"{_rules.listed(idle)}",
            )
