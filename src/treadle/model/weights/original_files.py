"""Chooses the files of a model's folder that an export keeps: all but those that are untrue of the trained model."""

import os
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from huggingface_hub import is_offline_mode, list_repo_files
from safetensors import SafetensorError, safe_open

from treadle import notices
from treadle.errors import InputError, first_line
from treadle.model.loading.history import HISTORY_FILE
from treadle.model.loading.hub import ADAPTER_CONFIG, CONFIG, Repository, read_json
from treadle.model.loading.merged_updates import UPDATES_FILE
from treadle.model.weights.folder import FileContent
from treadle.model.weights.stored_tensors import StoredTensor

# Each of these patterns is compared with every part of a file's path, so it also leaves out a whole folder.
_OTHER_FORMATS = (
    *("onnx", "openvino*", "coreml", "metal", "*.mlpackage", "*.mlmodel*", "*.onnx*", "*.tflite", "*.litertlm"),
    *("*.task", "*.gguf", "*.ggml", "ggml-*", "*.llamafile", "Modelfile", "*.h5", "*.msgpack", "*.ot", "*.keras"),
    *("*.nemo", "*.ckpt*", "*.pth", "*.pte", "*.distcp", "*.index.json", "consolidated*", "checklist.chk"),
    *("quantize_config.json", "quantization_config.json", "hf_quant_config.json"),
)
RECORD_FILES = (HISTORY_FILE, UPDATES_FILE)
_TRAINING_RECORDS = (
    *RECORD_FILES,
    *("README.md", "runs", "wandb", "logs", "tensorboard", "*.tfevents.*", "*.log"),
    *("checkpoint-*", "checkpoints", "global_step*", "latest", "zero_to_fp32.py", "trainer_state.json"),
    *("trainer_log.jsonl", "training_args.*", "training_*.png", "*_results.json", "optimizer*", "scheduler.*"),
    *("scaler.pt", "random_states_*"),
)
_HOUSEKEEPING = (".*", "__pycache__", "lost+found")
_KEPT_ALL_THE_SAME = ".gitattributes"
# These are weights of the model itself, but a subfolder may have another network under such a name.
WEIGHT_FILES = (
    *("model.safetensors*", "model.*.safetensors", "model-*-of-*", "pytorch_model*", "model*.bin", "model*.pt"),
    *("model*.npz", "adapter_model.*"),
)
_FOLDERS_OF_WEIGHTS = (".", "original")
_RUN_MARKER = "run.json"
# With these files, sentence-transformers takes a folder for a model that gives embeddings.
_EMBEDDING_FILES = ("modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "[0-9]_*/*")


def kept_files(repository: Repository, stored: Mapping[str, StoredTensor]) -> dict[str, Path]:
    """Return the files that an export takes from the original, by their paths in its folder.

    Left out are the files of the `stored` tensors, other copies of those, and what tells of the original's training.
    """
    weight_files = {tensor.file_name for tensor in stored.values()}
    names = [name for name in _file_names(repository) if name not in weight_files]
    other_models = _folders_of_other_models(repository, names)
    files = {}
    for name in names:
        path = PurePosixPath(name)
        if _is_left_out(path) or other_models.intersection(path.parents):
            continue
        file = repository.file(name)
        if file and not _repeats_tensors(file, stored):
            files[name] = file
    return files


def without_embedding_files(files: Mapping[str, FileContent]) -> dict[str, FileContent]:
    """Leave out the files that are untrue of an embedding model once it has become a classifier or a reward model."""
    return {name: content for name, content in files.items() if not _matches(name, _EMBEDDING_FILES)}


def _repeats_tensors(file: Path, stored: Mapping[str, StoredTensor]) -> bool:
    """Return whether a file has most of its tensors under names that the model's own tensors have."""
    if file.suffix != ".safetensors":
        return False
    try:
        with safe_open(file, "pt") as tensors:
            names = set(tensors.keys())
    except SafetensorError:
        return False
    return 2 * len(names & stored.keys()) > len(names)


def _is_left_out(path: PurePosixPath) -> bool:
    if str(path.parent) in _FOLDERS_OF_WEIGHTS and _matches(path.name, WEIGHT_FILES):
        return True
    return any(_is_left_out_anywhere(part) for part in path.parts)


def _is_left_out_anywhere(name: str) -> bool:
    return name != _KEPT_ALL_THE_SAME and _matches(name, _OTHER_FORMATS + _TRAINING_RECORDS + _HOUSEKEEPING)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _folders_of_other_models(repository: Repository, names: list[str]) -> set[PurePosixPath]:
    """Return the subfolders that hold a run, an adapter, or another version of the same model."""
    folders = set()
    for path in map(PurePosixPath, names):
        if len(path.parts) == 1 or _is_left_out(path):
            continue
        is_same_model = path.name == CONFIG and _model_type(repository, str(path)) == _model_type(repository, CONFIG)
        if is_same_model or path.name in (ADAPTER_CONFIG, _RUN_MARKER):
            folders.add(path.parent)
    return folders


def _model_type(repository: Repository, config_name: str) -> str | None:
    file = repository.file(config_name)
    if file is None:
        return None
    try:
        return read_json(file).get("model_type")
    except InputError:  # A subfolder's config.json may belong to any other program.
        return None


def _file_names(repository: Repository) -> list[str]:
    """Return the paths of a repository's files. If the hub cannot be asked, those are the files in its local cache."""
    if repository.commit is not None and not is_offline_mode():
        try:
            return list_repo_files(repository.name, revision=repository.commit)
        except Exception as error:  # The hub's client raises errors of many kinds.
            notices.warn(
                "original files",
                f"The hub does not list the files of {repository.name}: {first_line(error)}. The export has those that "
                "are in the cache, and may lack others, such as a licence. To add them, export again when it answers.",
            )
    config_file = repository.file(CONFIG)
    if config_file is None:
        return []
    root = config_file.parent
    names = []
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = [name for name in subfolders if not _is_left_out_anywhere(name)]
        names += [Path(folder, name).relative_to(root).as_posix() for name in files]
    return sorted(names)
