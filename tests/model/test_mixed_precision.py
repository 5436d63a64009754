"""Training in bfloat16: gradients within the stock model's own rounding error, from working copies that are fresh."""

import copy
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import treadle
from treadle.data.sample import Example
from treadle.engine.engine import Engine
from treadle.engine.narrowing import narrowed
from treadle.engine.options import OptimOptions
from treadle.engine.working_copies import using_working_copies, working_copy
from treadle.model.cpu.matmul import linear
from treadle.model.experts.grouped import group_experts
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.forward.micro_batcher import MicroBatcher, ObjectiveBatch
from treadle.model.head import chunked, softmax
from treadle.model.objective import TokenBatch
from treadle.model.preparing.precision import read_working_copies
from treadle.model.preparing.prepare import Preparation, prepare_model
from treadle.tasks.sft import CrossEntropy

import ranks
import reference
import runs
import tiny
from prepared import logprob_model

CPU = torch.device("cpu")
HALF = torch.bfloat16
JOB = ObjectiveBatch(TokenBatch.of(reference.chats()), {"policy": CrossEntropy()})


class PerSample:
    """The loss of `CrossEntropy`, by the head's other path, which computes the logits again in the backward pass."""

    unit = "sample"

    def loss(self, scores, batch):
        return -scores.values.sum() / batch.token_count, {}


def engine_of(module, budget, **settings):
    batcher = MicroBatcher({"policy": module}, budget)
    return Engine(batcher.models, batcher.forward, split=batcher.split, device="cpu", precision="bfloat16", **settings)


def prepared(model, **settings):
    return LogProbModel(model, prepare_model(model, Preparation(device=CPU, dtype=HALF, **settings)))


def gradients(model):
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return found


def stock_gradients(model, batch=JOB.batch, *, in_16_bits):
    for sample in batch.samples:
        tokens = torch.as_tensor(sample.tokens)
        with torch.autocast("cpu", HALF, enabled=in_16_bits):
            logits = model(tokens[None]).logits[0, :-1].float()
        losses = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
        (losses[torch.as_tensor(sample.scored[1:])].sum() / batch.token_count).backward()
    return gradients(model)


def assert_within_stock_rounding(model, budgets, **settings):
    """A tensor's error and the stock model's are two random draws of about one size, so it may be twice that."""
    exact = stock_gradients(model, in_16_bits=False)
    rounded = stock_gradients(model, in_16_bits=True)
    module = prepared(model, **settings)
    for budget, objective in budgets:
        engine_of(module, budget).run(ObjectiveBatch(JOB.batch, {"policy": objective}))
        found = gradients(model)
        assert found.keys() == exact.keys()
        for name, gradient in found.items():
            assert gradient.dtype == torch.float32
            assert (gradient - exact[name]).norm() <= 2 * (rounded[name] - exact[name]).norm(), (name, budget)


BUDGETS = [(9, CrossEntropy()), (30, PerSample()), (1000, CrossEntropy())]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(chunked, "ROWS", 10)
    monkeypatch.setattr(softmax, "_CACHED_LOGITS", 7 * tiny.VOCABULARY)
    monkeypatch.setattr("treadle.model.cpu.matmul._BLOCK_SIZE", 0)
    monkeypatch.setattr("treadle.model.cpu.matmul._FEWEST_BLOCK_ROWS", 40)


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_each_gradient_is_within_the_stock_models_rounding_error_at_any_micro_batch_size(small_blocks, kind):
    assert_within_stock_rounding(tiny.model(kind), BUDGETS)


def test_so_it_is_with_checkpointing_and_without_the_kernels(no_kernels):
    assert_within_stock_rounding(tiny.model(), BUDGETS[:1], activation_checkpointing=True)


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "gemma3_text", "gpt2", "granite", "mamba", *tiny.PLAIN])
def test_so_it_is_in_other_families(small_blocks, kind):
    assert_within_stock_rounding(tiny.model(kind), BUDGETS)


class KeepsBatch(treadle.Callback):
    def on_start(self, trainer):
        run = trainer.engine.run

        def keep_and_run(request):
            self.batch = request.batch
            return run(request)

        trainer.engine.run = keep_and_run


MORE_LAYOUTS = [{"tp": 2}, {"pp": 2}, {"replicas": 2}, {"cp": 2}]


@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        ("llama", [{"dp": 2}]),
        pytest.param("llama", MORE_LAYOUTS, marks=pytest.mark.wide),
        pytest.param("qwen3", [{"dp": 2}, *MORE_LAYOUTS], marks=pytest.mark.wide),
    ],
)
def test_so_it_is_on_two_ranks(tmp_path, kind, layouts):
    plain = {"name": "sgd", "lr": 1.0, "clip_norm": 0, "schedule": "constant"}  # The weights move by the gradient.
    settings = {"steps": 1, "batch_size": 6, "micro_batch_tokens": 64, "precision": "bfloat16", "optim": plain}
    alone = runs.options(treadle.SFT, tiny.save(tmp_path / "model", kind), tmp_path / "alone", **settings)
    treadle.train(alone, callbacks=[seen := KeepsBatch()])
    spread = [ranks.with_layout(alone, tmp_path / str(number), **layout) for number, layout in enumerate(layouts)]
    ranks.train_all(2, spread)

    model = tiny.model(kind)
    exact = stock_gradients(model, seen.batch, in_16_bits=False)
    rounded = stock_gradients(model, seen.batch, in_16_bits=True)
    for options in [alone, *spread]:
        trained = runs.trained(options.out)["policy"]
        for name, weight in model.named_parameters():
            gradient = weight - trained[f"model.{name}"]
            error = (gradient - exact[name]).norm()
            assert error <= 2 * (rounded[name] - exact[name]).norm(), (name, options.parallel)


@pytest.mark.parametrize(
    ("task", "settings"), [(treadle.SFT, {}), (treadle.GRPO, {"grpo": {"kl": 0.1}, "offload": True})]
)
def test_a_resumed_run_ends_with_the_bits_of_one_left_alone(llama, tmp_path, task, settings):
    options = runs.options(task, llama, tmp_path / "alone", steps=3, precision="bfloat16", **settings)
    treadle.train(options)
    treadle.train(replace(options, out=tmp_path / "resumed", stop_after=1))
    treadle.train(replace(options, out=tmp_path / "resumed"))
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "alone")


def test_the_embedding_of_the_padding_token_gets_no_gradient():
    token = int(JOB.batch.samples[0].tokens[3])
    model = tiny.model("qwen2", pad_token_id=token)
    engine_of(prepared(model), 1000).run(JOB)
    gradient = model.get_input_embeddings().weight.grad
    assert gradient.any() and not gradient[token].any()


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_layers_that_read_working_copies_as_on_a_gpu_give_the_bits_of_autocast_at_the_start(kind):
    model = tiny.model(kind).to(HALF).float()
    group_experts(model, HALF, CPU)
    engine_of(logprob_model(model), 30).run(JOB)
    expected = gradients(model)
    read_working_copies(model)
    with Operations() as operations:
        engine_of(logprob_model(model), 30).run(JOB)
    torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)
    assert operations.casts[model.model.layers[0].self_attn.q_proj.weight.data_ptr()] == 1


class Operations(TorchDispatchMode):
    """Counts the casts to bfloat16 by their source's address, and lists the shapes of the bfloat16 matmuls."""

    def __init__(self):
        super().__init__()
        self.casts = Counter()
        self.shapes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        name = operation.overloadpacket.__name__
        if name in ("copy_", "_to_copy") and result.dtype == HALF and args[-1].dtype == torch.float32:
            self.casts[args[-1].data_ptr()] += 1
        if name == "bitwise_and" and result.dtype == torch.int32:  # A weight's rounding begins with this.
            self.casts[args[0].data_ptr()] += 1
        if name == "mm" and result.dtype == HALF:
            self.shapes.add((args[0].shape, args[1].shape))
        return result


def test_a_step_casts_each_matrix_once_and_its_micro_batches_share_their_shapes():
    model = tiny.model()
    engine = engine_of(prepared(model), 64)

    def operations_of(lengths):
        samples = [reference.sample([length], range(length)) for length in lengths]
        examples = [Example(number, (sample,)) for number, sample in enumerate(samples)]
        with Operations() as operations:
            engine.run(ObjectiveBatch(TokenBatch.of(examples), {"policy": CrossEntropy()}))
        engine.step()
        return operations

    one = operations_of([40])
    several = operations_of([35, 41, 50, 63])
    assert several.shapes == one.shapes
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    assert [several.casts[weight.data_ptr()] for weight in matrices] == [1] * len(matrices)


def test_layers_that_read_the_same_input_round_it_once_unless_it_has_changed():
    x = torch.ones(3, 4)
    weight = torch.ones(2, 4, dtype=HALF)
    with Operations() as operations:
        linear(x, weight)
        linear(x, weight)
    assert operations.casts[x.data_ptr()] == 1
    assert (linear(x.mul_(2), weight) == 8).all()


def train_a_step(engine):
    engine.run(JOB)
    engine.step()


def load_other_weights(engine):
    state = copy.deepcopy(engine.state_dict())
    for weight in state["weights"]["policy"].values():
        weight.mul_(0.5)
    engine.load_state_dict(state)


@torch.no_grad()
def edit_in_place(engine):
    for weight in engine.models["policy"].parameters():
        weight.mul_(0.5)


def replace_data(engine):
    for weight in engine.models["policy"].parameters():
        weight.data = weight.data * 0.5


def edit_data(engine):
    for weight in engine.models["policy"].parameters():
        weight.data.mul_(0.5)


@pytest.mark.parametrize("change", [train_a_step, load_other_weights, edit_in_place, replace_data, edit_data])
def test_a_pass_never_reads_a_stale_working_copy(change):
    model = tiny.model()
    engine = engine_of(prepared(model), 1000, optim=OptimOptions(lr=0.01, schedule="constant"))
    # An edit through `.data` leaves no trace, so only between steps can it be noticed.
    with using_working_copies([] if change is edit_data else model.parameters()):
        before = engine.run(JOB, forward_only=True).loss
        change(engine)
        found = engine.run(JOB, forward_only=True).loss
    fresh = engine_of(LogProbModel(copy.deepcopy(model)), 1000, keeps_working_copies=False)
    assert found == fresh.run(JOB, forward_only=True).loss
    assert found != before


def test_a_working_copy_is_refreshed_in_place():
    model = tiny.model()
    engine = engine_of(prepared(model), 1000)
    weight = model.lm_head.weight
    with engine.holding_weights():
        first = working_copy(weight, HALF)
    train_a_step(engine)
    with engine.holding_weights():
        assert working_copy(weight, HALF) is first
        assert torch.equal(first, narrowed(weight, HALF))


@pytest.mark.parametrize("fits_16_bits", [True, False])
def test_a_reference_holds_its_matrices_in_16_bits_and_gives_the_policys_bits(fits_16_bits):
    policy = tiny.model()
    if fits_16_bits:
        policy.lm_head.weight.data = policy.lm_head.weight.data.to(HALF).float()
    frozen = copy.deepcopy(policy).requires_grad_(False)
    expected = engine_of(prepared(policy), 1000).run(JOB, forward_only=True).loss
    assert engine_of(prepared(frozen, is_policy=False), 1000).run(JOB, forward_only=True).loss == expected
    in_float32 = [name for name, weight in frozen.named_parameters() if weight.ndim == 2 and weight.dtype != HALF]
    assert in_float32 == ([] if fits_16_bits else ["model.embed_tokens.weight"])
