"""`treadle export`: a run, a checkpoint, an adapter or a model folder, as a Hugging Face folder or a GGUF file."""

import logging
import tempfile
from pathlib import Path
from typing import Literal

import torch
from huggingface_hub import HfApi

from treadle.checkpoint.format import MANIFEST, Checkpoint
from treadle.checkpoint.marker import best_step, is_run
from treadle.checkpoint.restore import find_checkpoint, restore, tokenizer_of
from treadle.checkpoint.store import Store
from treadle.commands.export.gguf import LlamaCpp, write_gguf
from treadle.errors import TreadleError, first_line, require
from treadle.inference.stops import stop_tokens
from treadle.model.loading.lora import has_lora
from treadle.model.loading.source import find_model
from treadle.model.options import Dtype
from treadle.model.weights.export import export_model
from treadle.model.weights.folder import CARD
from treadle.model.weights.publish import publish
from treadle.model.weights.stream import all_in, own_type
from treadle.model.weights.tensor_files import WEIGHTS, write_tensors
from treadle.run.results import write_adapter, write_model

logger = logging.getLogger(__name__)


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
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Write a model as a folder that plain transformers loads, or as a GGUF file. Returns that folder or file.

    Args:
        run: A run's folder, for its newest checkpoint (under --export.best, its best); a checkpoint; an adapter,
            which is merged into its base model; or a model.
        to: The folder to write, which must be new or empty. For GGUF it may also be a file that ends in .gguf.
        step: The step of the checkpoint.
        best: Take the best checkpoint by --save.best.
        dtype: The type of the weights; auto is the base model's own.
        adapter: Write the LoRA adapter alone, for peft, instead of merging it.
        format: hf for a Hugging Face folder, or gguf for llama.cpp and Ollama.
        quantize: The type of a GGUF file, such as q4_k_m or q8_0. By default bf16.
        llama_cpp: The folder of a llama.cpp checkout. By default its programs are looked for on the PATH.
        push: A repository on the Hugging Face hub to upload the result to.
        public: Make that repository public, if it is new.
    """
    path, to = Path(run).expanduser(), Path(to).expanduser()
    require(format in ("hf", "gguf"), f"--format is hf or gguf, not {format!r}.")
    require(format == "gguf" or not (quantize or llama_cpp), "--quantize and --llama_cpp are for --format gguf.")
    require(format == "hf" or not adapter, "A GGUF file holds the merged model, so leave out --adapter.")
    require(push or not public, "--public needs --push.")
    require(
        not to.exists() or (to.is_dir() and not any(to.iterdir())), f"--to {to} is taken. Name a new or empty folder."
    )
    require(next(each for each in to.absolute().parents if each.exists()).is_dir(), f"--to {to} lies inside a file.")
    require(step is None or not best, "Pass --step or --best, not both.")
    if step is not None or best:
        path = _checkpoint_of(path, step)
    if format == "hf":
        _write_folder(path, to, dtype, adapter)
        files = sorted(file for file in to.rglob("*") if file.is_file())
    else:
        files = _write_file(path, to, LlamaCpp.find(llama_cpp), quantize or "bf16")
    if push:
        _push(files, to if to.is_dir() else to.parent, push, public)
    return to if format == "hf" else files[0]


def _checkpoint_of(run: Path, step: int | None) -> Path:
    """That step's checkpoint, or with None the best."""
    require(is_run(run), f"--step and --best need a run's folder, and {run} is none.")
    steps = Store(run).steps()
    if step is None:
        step = best_step(run)
        if step not in steps:
            step = find_checkpoint(run).read("callbacks", "saving", "best")["step"]
        require(step in steps, f"{run} has no best checkpoint: it ran without --save.best.")
    require(step in steps, f"{run} has no checkpoint of step {step}. It has {', '.join(map(str, steps)) or 'none'}.")
    return Store(run).path(step or 0)


def _write_folder(path: Path, to: Path, dtype: Dtype, adapter: bool) -> None:
    if not (is_run(path) or (path / MANIFEST).exists()):
        require(not adapter, f"--adapter takes the adapter out of a run, and {path} is no run's folder or checkpoint.")
        source = find_model(str(path))
        model, tokenizer = source.load(None), source.tokenizer()
        card = (path / CARD).read_text() if (path / CARD).is_file() and not source.adapter_rank else None
        export_model(
            model,
            tokenizer,
            to,
            dtype,
            stop_tokens=stop_tokens(model, tokenizer),
            original=source.original(),
            card=card,
        )
        return
    checkpoint = find_checkpoint(path)
    if checkpoint.record["identity"]["task"] == "fit":
        require(not adapter, f"{path} has no adapter.")
        _write_module(checkpoint, to, dtype)
        return
    model = restore(checkpoint, lazy=True)
    require(has_lora(model) or not adapter, f"{path} trained without LoRA, so it has no adapter.")
    (write_adapter if adapter else write_model)(model, tokenizer_of(checkpoint), checkpoint, to, dtype)


def _write_module(checkpoint: Checkpoint, to: Path, dtype: Dtype) -> None:
    """The weights of a `treadle.fit` run."""
    if checkpoint.record["frozen"]:
        logger.warning(
            "%s holds only what trained. Put that in your module with treadle.load_weights.", checkpoint.path
        )
    weights = checkpoint.read("engine", "weights", "model")
    type_of = own_type if dtype == "auto" else all_in(getattr(torch, dtype))
    publish(to, lambda folder: write_tensors(folder / WEIGHTS, weights, type_of))


def _write_file(path: Path, to: Path, tools: LlamaCpp, kind: str) -> list[Path]:
    """The GGUF file, and then the other files that were written."""
    file = to if to.suffix == ".gguf" else to / f"model-{kind.lower()}.gguf"
    file.parent.mkdir(parents=True, exist_ok=True)
    before = set(file.parent.iterdir())
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as scratch:  # the system's own may be small
        _write_folder(path, model := Path(scratch, "model"), "float32", adapter=False)
        write_gguf(tools, model, file, kind)
        if file != to and (model / CARD).exists():
            (model / CARD).rename(to / CARD)
    return [file, *sorted(set(file.parent.iterdir()) - before - {file})]


def _push(files: list[Path], folder: Path, repository: str, public: bool) -> None:
    hub, names = HfApi(), [file.relative_to(folder).as_posix() for file in files]
    try:
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        exposed = not public and not hub.model_info(address.repo_id).private
        if not exposed:
            hub.upload_folder(repo_id=address.repo_id, folder_path=folder, allow_patterns=names)
    except Exception as error:  # the hub's client has many of its own
        raise TreadleError(
            f"The export is in {folder}, but the upload to {repository} failed: {first_line(error)}. Log in with "
            f"`hf auth login`, and send it with `hf upload {repository} {folder}`."
        ) from None
    require(
        not exposed, f"The export is in {folder}, but was not uploaded: {repository} is public. Pass --public true."
    )
    logger.info("Uploaded to %s.", address)
