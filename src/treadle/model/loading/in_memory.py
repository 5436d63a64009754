"""Makes a `ModelSource` of a transformers model that the user passes from Python. That model is never changed."""

import hashlib
import json
from dataclasses import replace
from functools import partial

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle.errors import require
from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.merged_updates import earlier_updates
from treadle.model.loading.scalar_head import head_weights
from treadle.model.loading.source import ModelSource, as_token_list, find_model

_CHECKSUM_BLOCK = 1 << 22  # the numbers that one operation of the checksum reads


def source_in_memory(given: PreTrainedModel, *, share: bool = False) -> ModelSource:
    """Return a source that builds the stock class anew, with copies of the given weights on their own device.

    With `share`, the layers' matrices are not copied, so they must stay frozen.
    """
    kind = type(given).__name__
    _require_readable(given)
    settings = json.loads(given.config.to_json_string())
    settings["architectures"] = [kind]
    settings.pop("dtype", None)  # A model that has only been widened keeps its identity.
    without_weights = find_model(settings, weights=False)
    _require_same_structure(given, without_weights.skeleton())
    without_weights.config.dtype = given.dtype

    def tokenizer() -> PreTrainedTokenizerBase:
        require(given.name_or_path, f"The {kind} in memory does not name its tokenizer. Pass that as `tokenizer`.")
        return find_model(given.name_or_path, weights=False).tokenizer()

    eos_token_id = given.generation_config.eos_token_id if given.can_generate() else None
    return replace(
        without_weights,
        name=f"<{kind} from Python>",
        load=partial(_load, given, without_weights, share=share),
        identity=partial(_identity, given),
        merged_updates=partial(earlier_updates, given),
        tokenizer=tokenizer,
        stop_tokens=partial(as_token_list, eos_token_id),
    )


def _require_readable(given: PreTrainedModel) -> None:
    kind = type(given).__name__
    require(
        not hasattr(given, "peft_config"),
        f"The {kind} in memory has a peft adapter. To train that further, save it and pass its folder. Otherwise pass "
        "the model that merge_and_unload() gives, with lora=treadle.LoraOptions(rank=...) for a new adapter.",
    )
    require(
        isinstance(given, PreTrainedModel),
        f"The model is a {kind}, and not a transformers model. treadle.fit trains any other module.",
    )
    require(
        not getattr(given, "is_quantized", False),
        f"The {kind} in memory is quantised, so its weights cannot be read back. Pass the model's name or folder.",
    )
    require(
        not any(weight.is_meta for weight in given.parameters()),
        f"The {kind} in memory has weights that are offloaded or were never loaded. Pass the model's name or folder.",
    )


def _require_same_structure(given: PreTrainedModel, stock: PreTrainedModel) -> None:
    differences = _structure(given) ^ _structure(stock)
    names = sorted({name for name, _, _ in differences})
    require(
        not names,
        f"The {type(given).__name__} in memory is not the model that its config describes: they differ at "
        f"{', '.join(names[:3])}. Pass a causal language model as transformers builds it. "
        "treadle.fit trains any other module.",
    )


def _structure(model: PreTrainedModel) -> set[tuple[str, str, torch.Size]]:
    """Return each weight's name, the class of the module that holds it, and its shape."""
    structure = set()
    for name, weight in model.named_parameters(remove_duplicate=False):
        path, _, _ = name.rpartition(".")
        structure.add((name, type(model.get_submodule(path)).__name__, weight.shape))
    return structure


def _load(
    given: PreTrainedModel, without_weights: ModelSource, dtype: torch.dtype | None, *, share: bool
) -> PreTrainedModel:
    # A new object has none of the given one's hooks and modes, and its constants were never rounded to 16 bits.
    with init_empty_weights(include_buffers=False):
        model = without_weights.load(None)
    embedding = given.get_input_embeddings()
    head = given.get_output_embeddings()
    may_train = set(embedding.parameters())
    if head is not None:
        may_train.update(head.parameters())
    if has_scalar_head(given):
        may_train.update(head_weights(given).values())

    def copy_of(name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return tensor.to(model.get_buffer(name).dtype, copy=True)
        is_shared = share and tensor.ndim > 1 and tensor not in may_train
        values = tensor.detach().to(dtype or tensor.dtype, copy=not is_shared)
        return nn.Parameter(values, requires_grad=model.get_parameter(name).requires_grad)

    copies: dict[Tensor, Tensor] = {}
    for name, tensor in given.state_dict(keep_vars=True).items():
        if tensor not in copies:  # Tied weights get one copy, and so stay tied.
            copies[tensor] = copy_of(name, tensor)
        path, _, key = name.rpartition(".")
        setattr(model.get_submodule(path), key, copies[tensor])
    if model.can_generate():
        model.generation_config = type(given.generation_config).from_dict(given.generation_config.to_dict())
        if head is not None and head.weight is not embedding.weight:
            model.config.tie_word_embeddings = False
    return model.eval()


def _identity(given: PreTrainedModel) -> str:
    """Return a checksum of the weights, which is computed on their own device.

    It sums each weight's bits times a fixed odd factor, in 64-bit integers, so that every device gives the same result.
    """
    factors = torch.arange(1, _CHECKSUM_BLOCK + 1, device=given.device) * 0x1E3779B97F4A7C15
    factors = (factors ^ (factors >> 31)) * 0x3F58476D1CE4E5B9
    factors |= 1
    total = hashlib.sha256()
    for tensor in given.state_dict().values():
        sums = []
        for block in tensor.flatten().split(_CHECKSUM_BLOCK):
            bits = block.float().view(torch.int32)
            sums.append((bits * factors[: len(bits)].to(bits.device)).sum())
        total.update(str(torch.stack(sums).tolist()).encode())
    return f"weights in memory {total.hexdigest()[:16]}"
