"""Each private name of another library still does what treadle relies on, and only treadle.internals uses any."""

import ast
import inspect
import re
import sys
from datetime import timedelta
from pathlib import Path

import datasets
import jsonargparse
import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

import treadle
from treadle.internals import datasets as of_datasets
from treadle.internals import jsonargparse as of_jsonargparse
from treadle.internals import kernels as of_kernels
from treadle.internals import peft as of_peft
from treadle.internals import python as of_python
from treadle.internals import ray as of_ray
from treadle.internals import torch as of_torch
from treadle.internals import transformers as of_transformers

import tiny

SOURCE = Path(treadle.__file__).parent
# Python documents these, although they begin with an underscore.
DOCUMENTED = {"_replace", "_asdict", "_fields", "_exit", "_current_frames", "_get_running_loop", "_typeshed"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def private_names_in(file):
    """Return the private names that a file imports, or reads from an object that is not an instance of its own."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls", "super()"):
            defined.add(node.attr)
        elif isinstance(node, ast.Attribute):
            used.add(node.attr)
        elif isinstance(node, ast.ImportFrom | ast.alias):
            used.update((getattr(node, "module", None) or getattr(node, "name", "")).split("."))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            used.add(str(getattr(node.args[1], "value", "")))
    return {name for name in used - defined - DOCUMENTED if is_private(name)}


def test_no_other_module_uses_a_private_name_of_another_library():
    files = [file for file in SOURCE.rglob("*.py") if file.parent.name != "internals"]
    assert {str(file.relative_to(SOURCE)): names for file in files if (names := private_names_in(file))} == {}
    assert "_foreach_norm" in private_names_in(SOURCE / "internals/torch.py")


def test_every_function_of_the_internals_has_a_test_here():
    modules = (of_datasets, of_jsonargparse, of_kernels, of_peft, of_python, of_ray, of_torch, of_transformers)
    functions = {
        name
        for module in modules
        for name, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__
    }
    assert functions - set(re.findall(r"of_\w+\.(\w+)", Path(__file__).read_text())) == set()


def test_a_modules_slots_include_those_that_are_none():
    module = nn.Sequential(nn.Linear(2, 2, bias=False))
    module.register_module("missing", None)
    module.register_buffer("empty", None)
    module.register_buffer("constant", torch.ones(1), persistent=False)
    assert list(of_torch.parameter_slots(module[0])) == ["weight", "bias"]
    assert list(of_torch.child_slots(module)) == ["0", "missing"]
    assert of_torch.persistent_buffer_slots(module) == ["empty"]


def test_a_module_reads_the_tensor_that_is_put_in_its_parameters_slot():
    layer = nn.Linear(1, 1, bias=False)
    weight = layer.weight
    of_torch.put_in_parameter_slot(layer, "weight", 3 * weight)
    layer(torch.ones(1)).backward()
    assert weight.grad.item() == 3


def test_a_shallow_copy_runs_with_its_own_parameters_and_children_and_leaves_the_original_alone():
    original, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    before = original(x)
    layer = of_torch.shallow_copy(original[0], parameters={"weight": 3 * torch.eye(2), "bias": None})
    assert of_torch.shallow_copy(original, children={"0": layer})(x).tolist() == [3, 3]
    assert torch.equal(original(x), before)


@pytest.mark.parametrize("register", [nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook])
def test_hooks_are_seen(register):
    module = nn.Identity()
    with register(module, print):
        assert of_torch.has_forward_hooks(module)
    assert not of_torch.has_forward_hooks(module)


def test_operations_on_lists_of_tensors():
    tensors = [torch.zeros(2), torch.zeros(1)]
    of_torch.copy_each(tensors, [torch.tensor([3.0, 4.0]), torch.ones(1)])
    of_torch.multiply_each(tensors, 2)
    assert of_torch.norms_of(tensors).tolist() == [10, 2]


def test_an_assertion_on_the_device_fails_with_its_message():
    of_torch.assert_on_device(torch.tensor(True), "It holds.")
    with pytest.raises(RuntimeError, match="It does not hold"):
        of_torch.assert_on_device(torch.tensor(False), "It does not hold.")


def test_bfloat16_matmuls_are_found_only_where_the_cpu_lists_them():
    cpu_info = Path("/proc/cpuinfo")
    flags = cpu_info.read_text() if cpu_info.exists() else ""
    listed = "amx_tile" in flags or "avx512_bf16" in flags
    assert listed or not of_torch.cpu_multiplies_bfloat16()


def test_the_allocator_reads_its_settings():
    """tests/null_gpu shows that they take effect."""
    with pytest.raises((RuntimeError, ValueError), match=r"expandable_segments|True"):
        of_torch.configure_allocator("expandable_segments:perhaps")


def test_one_graph_serves_every_length_and_a_second_can_be_refused():
    @torch.compile(backend="eager", dynamic=True)
    def doubled(x):
        return 2 * x

    with of_torch.compiling_for_every_length():
        doubled(torch.ones(4, 4))
        with of_torch.refusing_to_recompile():
            assert doubled(torch.ones(7, 4)).sum() == 56
            with pytest.raises(of_torch.recompile_error()):
                doubled(torch.ones(4, 4, dtype=torch.float64))


@pytest.fixture
def second_of_two_ranks():
    of_torch.join_fake_ranks(1, 2)
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def test_a_shard_knows_its_place(second_of_two_ranks):
    sharded = distribute_tensor(torch.zeros(5, 3), second_of_two_ranks, [Shard(0)], src_data_rank=None)
    assert of_torch.shard_bounds(sharded) == (slice(3, 5), slice(0, 3))


def test_under_fsdp_a_modules_numbers_stay_constants_to_the_compiler(second_of_two_ranks):
    def backend(graph, inputs):
        symbols.extend(each for each in inputs if isinstance(each, torch.SymInt))
        return graph

    layer, symbols = fully_shard(nn.Linear(4, 4), mesh=second_of_two_ranks), []
    of_torch.hide_fsdp_from_the_compiler(layer)
    torch.compile(lambda module: torch.ones(module.in_features), backend=backend, dynamic=True, fullgraph=True)(layer)
    assert symbols == []


def test_fsdp_casts_one_modules_shards_by_the_given_function(second_of_two_ranks):
    def cast(shard, dtype):
        casts.append((shard.numel(), dtype))
        return shard.to(dtype)

    casts = []
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    ours, other = (fully_shard(nn.Linear(4, 6), mesh=second_of_two_ranks, mp_policy=policy) for _ in range(2))
    of_torch.replace_fsdp_cast(ours, cast)
    other(torch.ones(4))
    ours(torch.ones(4))
    assert casts == [(12, torch.bfloat16), (3, torch.bfloat16)]
    assert of_torch._all_gather_inputs(lambda parameters: "stock", [object()]) == "stock"


def test_a_separate_group_works_without_the_default_one():
    timeout = timedelta(seconds=30)
    group = of_torch.separate_group(dist.HashStore(), 0, 1, host="127.0.0.1", nccl=False, timeout=timeout)
    group.broadcast([torch.ones(1)]).wait()
    assert group.size() == 1 and not dist.is_initialized()


def test_a_models_attention_can_be_chosen_and_swapped_for_a_while():
    def noted(module, query, *args, **kwargs):
        calls.append(module.layer_idx)
        return query.transpose(1, 2), None

    config, calls = tiny.model().config, []
    of_transformers.choose_attention(config, "sdpa")
    model = AutoModelForCausalLM.from_config(config)
    AttentionInterface.register("noted", noted)
    with of_transformers.using_attention(model.config, "noted"):
        model(torch.ones(1, 3, dtype=torch.long))
    model(torch.ones(1, 3, dtype=torch.long))
    assert calls == [0, 1] and of_transformers.attention_of(model.config) == "sdpa"


def test_each_modules_initialisation_can_be_wrapped_and_repeated():
    def wrapper(model, module, initialize):
        before = of_transformers.is_initialized(module)
        initialize()
        seen.setdefault(module, (before, of_transformers.is_initialized(module)))

    seen = {}
    with of_transformers.around_initialization(wrapper):
        model = tiny.model()
    assert seen[model.model.layers[0].mlp.up_proj] == (False, True)
    fresh = nn.Linear(64, 64)
    of_transformers.initialize(model, fresh)
    assert fresh.weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.1)


def test_the_tensors_that_transformers_passes_over_are_known():
    assert of_transformers.names_never_saved(tiny.model()) == set()


def test_a_config_keeps_its_path_under_the_known_key(llama):
    assert AutoConfig.from_pretrained(llama).to_dict()[of_transformers.PATH_KEY] == llama


def test_only_a_mixture_of_experts_records_router_logits():
    assert of_transformers.recorder_of(tiny.model("mixtral").model, "router_logits").target_class
    assert of_transformers.recorder_of(tiny.model().model, "router_logits") is None


def test_a_model_that_forgets_its_quantiser_can_be_cast(tmp_path):
    folder = tiny.save(tmp_path, hidden_size=64, intermediate_size=64)
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), device_map="cpu"
    )
    with pytest.raises(ValueError, match="quantized"):
        model.float()
    of_transformers.forget_quantizer(model)
    assert model.float().lm_head.weight.dtype == torch.float32


def test_an_adapter_is_switched_off_and_still_trains():
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    layer, x = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(4, 4)))[0], torch.ones(4)
    of_peft.switch_adapter(layer, on=False)
    assert torch.equal(layer(x), layer.base_layer(x)) and layer.lora_A["default"].weight.requires_grad
    of_peft.switch_adapter(layer, on=True)
    assert not torch.equal(layer(x), layer.base_layer(x))


def test_a_data_sets_fingerprint_follows_its_content():
    first, same, other = (datasets.Dataset.from_dict({"text": [text]}) for text in "aab")
    assert of_datasets.fingerprint_of(first) == of_datasets.fingerprint_of(same) != of_datasets.fingerprint_of(other)


def test_a_flag_keeps_its_annotation():
    parser = jsonargparse.ArgumentParser(add_help=False)
    parser.add_argument("--on", type=bool | None)
    assert [of_jsonargparse.type_of(action) for action in of_jsonargparse.actions_of(parser)] == [bool | None]


def test_the_function_under_a_hub_kernel_is_found():
    kernels = pytest.importorskip("kernels")

    def plain(x):
        return x

    assert of_kernels.wrapped_function(kernels.use_kernel_forward_from_hub("plain")(plain)) is plain


def test_ray_still_has_what_keeps_it_local():
    """No Ray is started here. Patching a name that has gone raises."""
    constants = pytest.importorskip("ray._private.ray_constants")
    with of_ray.staying_local():
        assert constants.ENABLE_RAY_CLUSTER is False


def test_a_packed_weight_multiplies_as_the_plain_one_does():
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    weight = torch.arange(15.0).view(5, 3)
    x = torch.arange(6.0).view(2, 3)
    packed = of_torch.pack_linear_weight(weight, rows=16)
    assert torch.equal(of_torch.linear_with_packed_weight(x, packed), x @ weight.T)


def test_quantised_vectors_keep_256_levels_and_are_summed_with_weights():
    vectors = torch.tensor([[0.0, 255, 7, 9], [-10, 500, 0, 2], [1, 256, 2, 3]])
    quantized = of_torch.quantize_vectors(vectors)
    assert quantized.dtype == torch.uint8
    assert torch.equal(of_torch.dequantize_vectors(quantized), vectors)
    indices = torch.tensor([0, 1, 2], dtype=torch.int32)
    starts = torch.tensor([0, 2, 3], dtype=torch.int32)
    sums = of_torch.weighted_sums_of_vectors(quantized, indices, starts, torch.tensor([2.0, 3, -1]))
    assert torch.equal(sums, torch.stack([2 * vectors[0] + 3 * vectors[1], -vectors[2]]))


def test_the_edit_count_rises_with_a_change_in_place():
    tensor = torch.ones(2)
    before = of_torch.edit_count(tensor)
    tensor.add_(1)
    assert of_torch.edit_count(tensor) > before


def test_a_stack_of_experts_gates_the_second_half_of_its_projection_by_the_first():
    stack = tiny.model("mixtral").model.layers[0].mlp.experts
    gate, up = torch.linspace(-2, 2, 8).view(2, 1, 4)
    torch.testing.assert_close(of_transformers.apply_gate(stack, torch.cat([gate, up], 1)), gate * gate.sigmoid() * up)


def test_a_grouped_matmul_multiplies_each_group_of_rows_by_its_own_matrix():
    rows = torch.randn(5, 8)
    matrices = torch.randn(3, 8, 4)
    ends = torch.tensor([2, 2, 5], dtype=torch.int32)
    expected = torch.cat([rows[:2] @ matrices[0], rows[2:] @ matrices[2]])
    torch.testing.assert_close(of_transformers.grouped_matmul(rows, matrices, ends), expected)


def test_a_stack_of_experts_normalises_its_outputs_with_its_own_norm():
    modeling = pytest.importorskip("transformers.models.muse_spark.modeling_muse_spark")
    stack = nn.Module.__new__(modeling.MuseSparkExperts)
    nn.Module.__init__(stack)
    stack.post_expert_norm = nn.RMSNorm(2, eps=0.0)
    found = of_transformers.apply_post_expert_norm(stack, torch.tensor([[3.0, -3.0]]), torch.tensor([0]))
    torch.testing.assert_close(found, torch.tensor([[1.0, -1.0]]))


def test_the_base_executable_is_a_file_of_the_base_installation():
    executable = Path(of_python.base_executable()).resolve()
    assert executable.is_file() and executable.is_relative_to(Path(sys.base_prefix).resolve())
