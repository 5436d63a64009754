"""The head of a `...ForSequenceClassification`, which is a reward model, a critic or a classifier.

In a decoder this head is the one layer `score`, which takes each token by itself. In an encoder it is all that follows
the layers, and it reads a whole text.
"""

import torch
from torch import nn
from transformers import PreTrainedModel

from treadle.model.labels import Labels, labels_in
from treadle.model.loading.copies import has_scalar_head, with_scalar_head
from treadle.model.loading.deferred import value_of

_NEW_WEIGHT_DEVIATION = 0.02  # as in BERT, GPT-2 and Llama


def is_encoder(model: PreTrainedModel) -> bool:
    """Return whether the model gives one result for a whole text, whose tokens see each other in both directions."""
    return has_scalar_head(model) and not hasattr(model, "score")


def labels_of(model: PreTrainedModel) -> Labels | None:
    """Return a classifier's labels, or None for any other model."""
    return labels_in(model.config) if has_scalar_head(model) else None


def head_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the modules of a scalar head that have weights, by their paths. BERT keeps one of them in its body."""
    body = model.base_model
    modules = {}
    if getattr(body, "pooler", None) is not None:
        modules[f"{model.base_model_prefix}.pooler"] = body.pooler
    for name, child in model.named_children():
        if child is not body and list(child.parameters()):
            modules[name] = child
    return modules


def head_weights(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Return the weights of a scalar head, by their names in the model."""
    weights: dict[str, nn.Parameter] = {}
    for path, module in head_modules(model).items():
        weights.update(module.named_parameters(prefix=path))
    return weights


def output_layer(model: PreTrainedModel) -> nn.Linear:
    """Return the layer of a scalar head that gives the score or the logits."""
    _, last_module = head_modules(model).popitem()
    layers = [module for module in last_module.modules() if isinstance(module, nn.Linear)]
    return layers[-1]


def new_matrix(*shape: int) -> torch.Tensor:
    """Return random starting values for a matrix of a head, in float32."""
    return _NEW_WEIGHT_DEVIATION * torch.randn(shape)


@torch.no_grad()
def with_labels(model: PreTrainedModel, labels: Labels, *, known: Labels | None) -> PreTrainedModel:
    """Return the model as a classifier with these labels. Those that are `known` to it keep what they have learned."""
    if not has_scalar_head(model):
        model = with_scalar_head(model)
    layer = output_layer(model)
    count = len(labels.names)
    fresh = {"weight": new_matrix(count, layer.in_features), "bias": torch.zeros(count)}
    old_rows = {name: row for row, name in enumerate(known.names)} if known else {}
    for key, old_weight in list(layer.named_parameters()):
        old_values = value_of(old_weight)
        values = fresh[key].to(old_values.device)
        for row, name in enumerate(labels.names):
            if name in old_rows:
                values[row] = old_values[old_rows[name]]
        setattr(layer, key, nn.Parameter(values))
    layer.out_features = count
    model.num_labels = count
    labels.write_into(model.config)
    return model
