"""What each library's `save_pretrained` does, apart from writing the weights."""

import copy
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from shardinit.torch._checkpoint import _families
from shardinit.torch._checkpoint._encodings import UnquantizableError
from shardinit.torch._checkpoint._schemes import _declarations
from shardinit.torch._checkpoint._schemes._declarations import Declared, Files
from shardinit.torch._compat import _modes

State = dict[str, torch.Tensor]


class Library:
    """For a model of no library, whose checkpoint is its state dict.

    The model has stand-ins for its tensors, and its modules' attributes are restored afterwards.
    """

    stem = "model"
    """Of the names of the weights' files."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def quantization(self, beside: Files) -> Declared | None:
        """The one that the config, or a file beside it, asks for."""
        return None

    def drop_quantization(self) -> None:
        """Takes it out of the config."""

    def config_files(self) -> dict[str, bytes]:
        return {}

    def index_metadata(self) -> dict[str, int]:
        return {}

    def as_saved(self, state: State, is_quantized: bool) -> State:
        """With the names and shapes of the files. What it does to the tensors is recorded."""
        return state


class Transformers(Library):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if getattr(model, "_hf_peft_config_loaded", False):
            raise ValueError(
                f"this {type(model).__name__} has adapters, and save_pretrained would write only "
                "those: save the checkpoint before adding them"
            )
        # Saving writes to both.
        model.config = copy.deepcopy(model.config)
        if hasattr(model, "generation_config"):
            model.generation_config = copy.deepcopy(model.generation_config)

    def quantization(self, beside: Files) -> Declared | None:
        declared = _declarations.declared_by(self.model, beside)
        source = self.model.config.name_or_path
        for path in (Path(source, name) for name in _declarations.FILES):
            if declared is None and source and path.is_file():
                raise UnquantizableError(
                    f"{path} declares a quantization that the model's config lacks, and only "
                    "`shardinit write` reads the files beside a config"
                )
        return declared

    def drop_quantization(self) -> None:
        _declarations.drop_from(self.model.config)

    def config_files(self) -> dict[str, bytes]:
        from transformers.utils import logging

        for config in (self.model.config, self.model.config.get_text_config(decoder=True)):
            _families.drop_prediction_layers(vars(config), self.model)
        self.model.should_save_on_this_rank = lambda is_main_process: True
        showed_progress = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            return _files_from(lambda folder: self.model.save_pretrained(folder, state_dict={}))
        finally:
            if showed_progress:
                logging.enable_progress_bar()

    def index_metadata(self) -> dict[str, int]:
        return {"total_parameters": self.model.num_parameters()}

    def as_saved(self, state: State, is_quantized: bool) -> State:
        from transformers.core_model_loading import revert_weight_conversion
        from transformers.modeling_utils import remove_tied_weights_from_state_dict

        ignored = self.model._keys_to_ignore_on_save or ()
        state = {name: tensor for name, tensor in state.items() if name not in ignored}
        with _modes.without_modes():  # It finds the ties only if it sees that they are on meta.
            kept = remove_tied_weights_from_state_dict(dict(state), self.model)
        self._check_tied_on_loading(state.keys() - kept.keys())
        revert = functools.partial(revert_weight_conversion, self.model)
        return _families.as_published(_families.of(self.model.config), kept, revert, is_quantized)

    def _check_tied_on_loading(self, dropped: set[str]) -> None:
        """A loader ties what the config says, and the modules that the constructor shares."""
        if not dropped:
            return
        ties = self.model.get_expanded_tied_weights_keys(all_submodels=True)
        modules = [module for _, module in self.model.named_modules(remove_duplicate=False)]
        for name in sorted(dropped - {*ties, *ties.values()}):
            if modules.count(self.model.get_submodule(name.rpartition(".")[0])) == 1:
                raise ValueError(
                    f"{name!r} is tied to another tensor, and the config does not say so, so a "
                    "loader would find it missing: set tie_word_embeddings, or untie it"
                )


class Diffusers(Library):
    stem = "diffusion_pytorch_model"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if not hasattr(model, "_internal_dict"):
            raise ValueError(
                f"{type(model).__name__} has no config of its own: save each model that it holds"
            )
        model._internal_dict = copy.deepcopy(model._internal_dict)  # Saving writes to it.

    def quantization(self, beside: Files) -> Declared | None:
        if (asked := self.model.config.get("quantization_config")) is None:
            if beside:
                raise UnquantizableError(f"a diffusers model is not quantized by {min(beside)}")
            return None
        method = (asked if isinstance(asked, dict) else vars(asked)).get("quant_method")
        raise UnquantizableError(
            f"the config's quant_method is {method!r}, and no diffusers model is written quantized"
        )

    def drop_quantization(self) -> None:
        config = self.model.config
        kept = {name: value for name, value in config.items() if name != "quantization_config"}
        self.model._internal_dict = type(config)(kept)

    def config_files(self) -> dict[str, bytes]:
        return _files_from(self.model.save_config)


def library_of(model: Module) -> Library:
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(model).__mro__}
    if ("transformers", "PreTrainedModel") in bases:
        return Transformers(model)
    if ("diffusers", "ModelMixin") in bases:
        return Diffusers(model)
    return Library(model)


def _files_from(save: Callable[[str], object]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            save(folder)
        except OSError:
            raise
        except Exception as error:
            raise ValueError(f"the model's library cannot save its config: {error}") from error
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
