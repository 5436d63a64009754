import pytest
import torch
from peft import LoraConfig, get_peft_model

import tiny


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """Return the folders of tiny models that have enough layers for four stages, by name."""
    root = tmp_path_factory.mktemp("deep")
    depth = {"num_hidden_layers": 4}
    models = {kind: tiny.save(root / kind, kind, **depth) for kind in ("llama", "qwen3", "mixtral", "gpt2")}
    models["dropout"] = tiny.save(root / "dropout", attention_dropout=0.1, **depth)
    # Gemma is stored in bfloat16, and has an embedding scale that bfloat16 would round.
    kinds = ["sliding_attention", "full_attention"] * 2
    tiny.model("gemma3_text", layer_types=kinds, **depth).to(torch.bfloat16).save_pretrained(root / "gemma")
    tiny.tokenizer().save_pretrained(root / "gemma")
    # Neither of this adapter's matrices is zero, so that both have a gradient.
    config = LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(tiny.model("qwen3", **depth), config)
    adapted.peft_config["default"].base_model_name_or_path = models["qwen3"]
    adapted.save_pretrained(root / "adapter")
    return models | {"gemma": str(root / "gemma"), "adapter": str(root / "adapter")}
