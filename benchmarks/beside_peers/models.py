"""The models that the rows run on: from the hub, random, or taught to call a tool."""

from benchmarks.beside_peers import inputs, tool_task
from benchmarks.beside_peers.workloads import Job

HUB_MODELS = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "135m-base": "HuggingFaceTB/SmolLM2-135M",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "vision": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
}
TEACHER = "360m"
RANDOM_CONFIGS = {
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "hidden_size": 768,
        "intermediate_size": 2560,
        "num_hidden_layers": 12,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "tie_word_embeddings": True,
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 6,
    },
    "llama-0.9b": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 18,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
    },
    "experts": {
        "model_type": "qwen3_moe",
        "hidden_size": 512,
        "moe_intermediate_size": 384,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    },
    "qwen3": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 10,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
}


def save_random_model(name, folder):
    """Save a model with random weights and one of RANDOM_CONFIGS, together with SmolLM2's tokenizer."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(HUB_MODELS["135m"])
    config = transformers.AutoConfig.for_model(
        **RANDOM_CONFIGS[name],
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        max_position_embeddings=8192,
    )
    torch.manual_seed(0)
    tokenizer.save_pretrained(folder)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def real_model(name, *, data, files):
    """Return the hub id or the folder of a model. One that must be made is made once, in the folder `files`."""
    if name in HUB_MODELS:
        return HUB_MODELS[name]
    folder = files / name
    if name == "taught":  # A finished run is not trained again.
        return tool_task.teach(HUB_MODELS["135m"], inputs.tool_examples(data), folder)
    if not (folder / "model.safetensors").exists():
        save_random_model(name, folder)
    return str(folder)


def make_job(workload, *, find_model, data, files, llama_cpp):
    """Return a workload with its rows and its models. `find_model` is `real_model`, or its tiny counterpart."""
    import torch
    import transformers

    model = find_model(workload.model, data=data, files=files)
    teacher = None
    if workload.task == "distill":
        teacher = find_model(TEACHER, data=data, files=files)
    for name in filter(None, [model, teacher]):
        transformers.utils.cached_file(name, "model.safetensors")  # No trial's start-up should include a download.
    with torch.device("meta"):
        skeleton = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(model))
    return Job(
        workload=workload,
        rows=inputs.rows_of(workload, data),
        model=model,
        teacher=teacher,
        tokenizer_file=transformers.utils.cached_file(model, "tokenizer.json"),
        parameter_count=skeleton.num_parameters(),
        threads=torch.get_num_threads(),
        files=files,
        llama_cpp=llama_cpp,
    )
