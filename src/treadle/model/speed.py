"""torch.compile for a language model."""

from treadle.model.backbone import Model


def compile_layers(model: Model) -> None:
    """Compile the feed-forward blocks and the norms, for any row length. Attention stays eager: its shape is the forest's."""
    for name, module in model.named_modules():
        if name.endswith(".mlp") or type(module).__name__.endswith("RMSNorm"):
            module.compile(dynamic=True)
