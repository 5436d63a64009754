"""`treadle export` writes a run, a checkpoint, an adapter or a model as a Hugging Face folder or a GGUF file."""

import shutil
import tempfile
from pathlib import Path
from typing import Literal

from treadle.checkpoint.format import MANIFEST
from treadle.checkpoint.marker import best_step, is_run
from treadle.checkpoint.restore import find_checkpoint, find_source, restore, tokenizer_of
from treadle.checkpoint.store import Store
from treadle.checkpoint.sweep_record import winner_if_sweep
from treadle.commands.export.fitted import export_fitted_module
from treadle.commands.export.gguf import projector_of, write_gguf
from treadle.commands.export.llama_cpp import LlamaCpp
from treadle.commands.export.upload import upload
from treadle.errors import InputError, require
from treadle.inference.stops import exported_stop_tokens
from treadle.model.loading.lora import has_lora
from treadle.model.loading.trained import load_trained
from treadle.model.options import Dtype
from treadle.model.weights.export import export_model
from treadle.model.weights.folder import CARD
from treadle.model.weights.publish import files_in
from treadle.model.weights.records import records_of
from treadle.run.results import write_adapter, write_model


def export(
    run: str | Path,
    to: str | Path,
    *,
    step: int | None = None,
    best: bool = False,
    dtype: Dtype = "float32",
    adapter: bool = False,
    format: Literal["hf", "gguf"] = "hf",
    quantize: str | None = None,
    llama_cpp: str | Path | None = None,
    projector: bool = True,
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Write a model as a folder that plain transformers loads, or as a GGUF file. Return that folder or file.

    Args:
        run: What to export: a run's folder, a checkpoint, an adapter or a model. A run stands for its newest
            checkpoint, or under --export.best for its best. An adapter is merged into its base model.
        to: The folder to write, which must be new or empty. For GGUF it may also be a file that ends in .gguf.
        step: Export the run's checkpoint of this step.
        best: Export the run's best checkpoint, by the metric of --save.best.
        dtype: The data type of the exported weights. With auto, each tensor has the type that it came in.
        adapter: Write the LoRA adapter alone, for peft, instead of merging it.
        format: Write a Hugging Face folder (hf), or a GGUF file for llama.cpp and Ollama (gguf).
        quantize: The type of the GGUF file's weights, such as q4_k_m or q8_0. The default is bf16.
        llama_cpp: The folder of a llama.cpp checkout. By default its programs are looked for on the PATH.
        projector: Write a vision model's projector file beside its GGUF file. With false, it takes text alone.
        push: Upload the export to this repository on the Hugging Face hub.
        public: Make that repository public if it is new, and allow the upload if it is public already.
    """
    path = winner_if_sweep(Path(run).expanduser())
    to = Path(to).expanduser()
    require(format in ("hf", "gguf"), f"--format is hf or gguf, not {format!r}.")
    is_gguf = format == "gguf"
    conflicts = {
        "--quantize is for --format gguf.": quantize and not is_gguf,
        "--llama_cpp is for --format gguf.": llama_cpp and not is_gguf,
        "--projector is for --format gguf.": not projector and not is_gguf,
        "A GGUF file holds the merged model, so leave out --adapter.": adapter and is_gguf,
        "A GGUF file's type is set by --quantize, such as f16, so leave out --dtype.": dtype != "float32" and is_gguf,
        "--public needs --push.": public and not push,
        "Pass --step or --best, not both.": step is not None and best,
    }
    problems = [message for message, is_present in conflicts.items() if is_present]
    require(not problems, " ".join(problems))
    _require_free(to)
    if step is not None or best:
        require(is_run(path), f"--step and --best need a run's folder, and {path} is none.")
        path = _checkpoint_at(path, _best_step(path) if step is None else step)

    if format == "hf":
        _export_folder(path, to, dtype, adapter=adapter)
        result = to
        folder = to
        files = files_in(to)
    else:
        files = _export_gguf(path, to, LlamaCpp.find(llama_cpp), kind=quantize or "bf16", with_projector=projector)
        result = files[0]
        folder = result.parent
    if push:
        upload(files, folder, push, public=public)
    return result


def _require_free(to: Path) -> None:
    is_empty_folder = to.is_dir() and not files_in(to)
    require(not to.exists() or is_empty_folder, f"--to {to} is taken. Name a new or empty folder.")
    nearest_existing = next(parent for parent in to.absolute().parents if parent.exists())
    require(nearest_existing.is_dir(), f"--to {to} lies inside a file.")


def _best_step(run: Path) -> int:
    """Return the step of the run's best checkpoint."""
    steps = Store(run).steps()
    step = best_step(run)
    if step not in steps:
        step = find_checkpoint(run).read("callbacks", "saving", "best")["step"]
    if step is None or step not in steps:
        raise InputError(f"{run} has no best checkpoint: it ran without --save.best.")
    return step


def _checkpoint_at(run: Path, step: int) -> Path:
    store = Store(run)
    steps = store.steps()
    available = ", ".join(map(str, steps)) or "none"
    require(step in steps, f"{run} has no checkpoint of step {step}. It has {available}.")
    return store.path(step)


def _export_folder(path: Path, to: Path, dtype: Dtype, *, adapter: bool) -> None:
    """Write whatever `path` holds as a Hugging Face folder."""
    if not is_run(path) and not (path / MANIFEST).exists():
        require(not adapter, f"--adapter takes the adapter out of a run, and {path} is no run's folder or checkpoint.")
        _export_model_or_adapter(path, to, dtype)
        return
    checkpoint = find_checkpoint(path)
    if checkpoint.record["identity"]["task"] == "fit":
        require(not adapter, f"{path} has no adapter.")
        export_fitted_module(checkpoint, to, dtype)
        return
    model = restore(checkpoint, lazy=True)
    if adapter:
        require(has_lora(model), f"{path} trained without LoRA, so it has no adapter.")
        write_adapter(model, tokenizer_of(checkpoint), checkpoint, to, dtype)
    else:
        write_model(model, tokenizer_of(checkpoint), checkpoint, to, dtype)


def _export_model_or_adapter(path: Path, to: Path, dtype: Dtype) -> None:
    """Write a model's folder again, or an adapter's merged into its base model."""
    source = find_source(path)
    if not source.scalar:
        source.require_decoder(str(path))
    model = load_trained(source, None)
    tokenizer = source.tokenizer()
    stops = exported_stop_tokens(model, tokenizer) if source.adapter_rank else ()
    records = records_of(model, source.history)
    export_model(model, tokenizer, to, dtype, stop_tokens=stops, original=source.original(), records=records)
    if (path / CARD).is_file() and not source.adapter_rank:  # An adapter's card would not describe the merged model.
        shutil.copyfile(path / CARD, to / CARD)


def _export_gguf(path: Path, to: Path, tools: LlamaCpp, *, kind: str, with_projector: bool) -> list[Path]:
    """Write whatever `path` holds as a GGUF file. Return that file, and then the other files that were written."""
    names_a_file = to.suffix == ".gguf"
    file = to if names_a_file else to / f"model-{kind.lower()}.gguf"
    folder = file.parent
    require(not projector_of(file).exists(), f"{projector_of(file)} belongs to another model. Choose another --to.")
    folder.mkdir(parents=True, exist_ok=True)
    files_before = set(folder.iterdir())
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:  # The system's own /tmp may be too small.
        model = Path(scratch, "model")
        _export_folder(path, model, "float32", adapter=False)
        write_gguf(tools, model, file, kind, with_projector=with_projector)
        if not names_a_file and (model / CARD).exists():
            (model / CARD).rename(folder / CARD)
    other_files = set(folder.iterdir()) - files_before - {file}
    return [file, *sorted(other_files)]
