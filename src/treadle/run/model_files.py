"""Decides when a language run writes tokenizer/, base/, model/ and adapter/ in its folder."""

from functools import partial

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle.checkpoint.format import Checkpoint
from treadle.checkpoint.restore import TOKENIZER, restore
from treadle.engine.hardware import return_freed_memory
from treadle.model.loading.export import is_intact, publish
from treadle.model.loading.lora import has_lora
from treadle.model.loading.source import ModelSource
from treadle.model.loading.tokenizer import save_tokenizer
from treadle.run import base_model
from treadle.run.lifecycle import Run
from treadle.run.results import write_adapter, write_model
from treadle.tasks.options import LanguageOptions


class ModelFiles:
    """Writes the folders that a language run keeps beside its checkpoints.

    tokenizer/ and base/ make sure that any checkpoint can be exported later. base/ is a copy of the starting model,
    and is written only if that model might not be found again. model/ and adapter/ are the run's result.
    """

    def __init__(
        self,
        run: Run,
        options: LanguageOptions,
        source: ModelSource,
        tokenizer: PreTrainedTokenizerBase,
        *,
        trains: bool,
    ) -> None:
        self._folder = run.folder.path
        self._mesh = run.mesh
        self._options = options
        self._source = source
        self._tokenizer = tokenizer
        self._trains = trains
        self._needs_base = base_model.needs_copy(options, source)
        self._has_saved = False

    def write_at_start(self) -> None:
        """Write tokenizer/, and also base/ if the run needs one and its starting model is on the disk."""
        if not self._mesh.ranks.first:
            return
        publish(self._folder / TOKENIZER, partial(save_tokenizer, self._tokenizer))
        if self._needs_base and not self._options.model_in_memory:
            base_model.write_copy(self._source, self._tokenizer, self._folder)

    def write_before_save(self) -> None:
        """Before the first checkpoint, write base/ if the run needs one and its starting model is only in memory."""
        if self._needs_base and self._options.model_in_memory and not self._has_saved:
            base_model.write_copy_from_memory(self._options.model, self._tokenizer, self._folder)
        self._has_saved = True

    def export(self, policy: PreTrainedModel, checkpoint: Checkpoint) -> None:
        """Write model/, and under LoRA also adapter/. `policy` must hold the checkpoint's weights."""
        return_freed_memory()
        model = policy
        if self._mesh.layout.splits or policy.storage.rounds_frozen:
            # This rank has only a part of the model, or only rounded copies of its frozen weights.
            model = restore(checkpoint, lazy=True)
        export = self._options.export
        if has_lora(model):
            write_adapter(model, self._tokenizer, checkpoint, self._folder / "adapter", export.dtype)
        if export.merged:
            write_model(model, self._tokenizer, checkpoint, self._folder / "model", export.dtype)

    def exports_are_intact(self) -> bool:
        """Return whether every folder that a finished run leaves as its result is there and undamaged."""
        return all(is_intact(self._folder / name) for name in self._result_folders())

    def _result_folders(self) -> list[str]:
        if not self._trains:
            return []
        folders = []
        if self._options.export.merged:
            folders.append("model")
        if self._options.lora.rank:
            folders.append("adapter")
        return folders
