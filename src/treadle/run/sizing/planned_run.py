"""A run that is planned but not started: its steps, its micro-batches, its peak memory and its time."""

import math
from functools import cached_property

import psutil
import torch

from treadle.model.backbone import POLICY
from treadle.model.loading.source import ModelSource
from treadle.model.memory import formula
from treadle.model.memory.formula import total_bytes
from treadle.model.preparing.capability_probe import capabilities_of, require_causal
from treadle.rollout.rewards.items import judge_models
from treadle.rollout.rewards.judge.local import LocalJudge
from treadle.rollout.rewards.model import FrozenRewardModel
from treadle.rollout.rewards.spec import reward_model_sources
from treadle.run.model_checks import require_suitable_models
from treadle.run.sizing import speed
from treadle.run.sizing.estimate import MemoryEstimate
from treadle.run.sizing.hardware import Hardware
from treadle.run.sizing.micro_batch import estimated_micro_batch_tokens
from treadle.run.sizing.weightless import weightless_models
from treadle.run.sizing.workload import FirstBatches, RankWorkload, survey_batches, workload_of
from treadle.tasks.options import GenerativeOptions, LanguageOptions, is_reinforcement
from treadle.tasks.task import Task


class PlannedRun:
    """One set of options on one kind of device.

    The data is read only when a figure needs it, since the search for flags that fit rejects most runs without that.
    """

    def __init__(self, task: Task[LanguageOptions], source: ModelSource, hardware: Hardware) -> None:
        self.task = task
        self.options = task.options
        self.layout = task.context.mesh.layout
        self.source = source
        self.hardware = hardware

        roles = weightless_models(task, source, hardware.dtype(self.options.precision))
        require_suitable_models(task, roles)
        self.policy = roles[POLICY].model
        capabilities = capabilities_of(self.policy, torch.device("cpu"))
        require_causal(self.policy, capabilities)
        if self.options.activation_checkpointing:
            capabilities = capabilities.checkpointed()
        self.estimate = MemoryEstimate(task, roles, capabilities, hardware)
        # By now this process has imported what the run would, opened its data and checked the model as a run does.
        self._library_bytes = psutil.Process().memory_info().rss
        self.usable_bytes = hardware.usable_bytes(self.layout)
        self.micro_batch_tokens = self.options.micro_batch_tokens or estimated_micro_batch_tokens(self.estimate)
        self.steps = self.options.steps
        if not self.steps and task.context.corpus.train:
            self.steps = task.steps_in(self.options.epochs or 1)

    @cached_property
    def survey(self) -> FirstBatches:
        return survey_batches(self.task, self.steps)

    @cached_property
    def workload(self) -> RankWorkload:
        return workload_of(self.survey, self.estimate, self.micro_batch_tokens)

    @cached_property
    def step_seconds(self) -> float | None:
        return speed.step_seconds(self.estimate, self.survey, self.workload.step)

    @property
    def state_fits(self) -> bool:
        """Whether the run fits if its micro-batches take no memory."""
        return self.estimate.fixed_bytes <= self.usable_bytes

    @property
    def fits(self) -> bool:
        return self.state_fits and total_bytes(self.peak) <= self.usable_bytes

    @cached_property
    def peak(self) -> dict[str, float]:
        """The parts of one device's peak memory, in bytes. On a CPU the peak is that of the whole process."""
        state = self.estimate.state_on_device
        throughout = {
            "weights": state.weights + self.estimate.teacher_head_bytes,
            "optimizer state": state.optimizer,
        }
        if self.hardware.is_cpu or not getattr(self.options, "offload", False):
            throughout["reward models"] = self._reward_model_bytes()
            throughout["judge"] = self._judge_bytes()
        training = self._training_parts()
        sampling = self._sampling_parts()
        if self.hardware.is_cpu:
            throughout["Python and libraries"] = self._library_bytes
            training["gaps in the heap"] = self._heap_gap_bytes(training)
            training["copy for a checkpoint"] = self._checkpoint_copy_bytes()
        elif total_bytes(sampling) <= formula.SAMPLER_KEPT_SHARE * self.hardware.memory:
            training["sampler"] = total_bytes(sampling)  # a larger sampler frees all its memory for training
        parts = throughout | max(training, sampling, key=total_bytes)
        return {part: size for part, size in parts.items() if size}

    @property
    def host_bytes(self) -> float:
        """The host memory that one GPU's rank needs."""
        largest_weight = formula.FLOAT32 * max(weight.numel() for weight in self.policy.parameters())
        loading = 2 * largest_weight  # as it is read, and once more as it is converted
        offloaded = self.estimate.state.total if self.layout.offload else 0
        return self._library_bytes + offloaded + max(loading, self._checkpoint_copy_bytes())

    def _reward_model_bytes(self) -> int:
        """Return the size of the weights of the run's reward models, which the first rank holds."""
        total = 0
        for source in reward_model_sources(getattr(self.options, "all_rewards", None)):
            model = FrozenRewardModel(
                source,
                device=torch.device(self.hardware.device_type),
                check_stop=lambda: None,
                offload=False,
                quantization=self.options.quantize,
                commits={},
            )
            total += model.weight_bytes()
        return total

    def _judge_bytes(self) -> int:
        """Return the memory of the run's local judges, which the first rank holds."""
        options = self.options
        if not isinstance(options, GenerativeOptions) or options.judge.url:
            return 0
        device = torch.device(self.hardware.device_type)
        total = 0
        for model in judge_models(options.all_rewards):
            total += LocalJudge(model, device=device, dtype=self.estimate.dtype, commits={}).memory_bytes()
        return total

    def _training_parts(self) -> dict[str, float]:
        estimate = self.estimate
        gradients = estimate.state_on_device.gradients
        micro_batch = self._largest_micro_batch_parts()
        if self.workload.accumulates or len(estimate.trained) > 1 or self.layout.splits:
            parts = {"gradients": gradients} | micro_batch
        else:
            # A step's only micro-batch frees its activations as it makes the gradients. The head's come first.
            head_gradient = formula.FLOAT32 * estimate.sizes[POLICY].trained_embedding_parameters
            parts = max({"gradients": head_gradient} | micro_batch, {"gradients": gradients}, key=total_bytes)
        parts["keys and values between chunks"] = estimate.carried_bytes(self.workload.carried_tokens)
        parts["gathered layers"] = estimate.fsdp_bytes
        return parts

    def _largest_micro_batch_parts(self) -> dict[str, float]:
        estimate = self.estimate
        step = self.workload.step
        tokens = self.workload.largest_micro_batch
        scored_share = min(step.scored_tokens / step.tokens, 1)
        parts = estimate.micro_batch_bytes(tokens=tokens, scored_tokens=tokens * scored_share)
        if self.hardware.is_cpu and estimate.uses_attention_dropout:
            pairs = 2 * tokens * step.attended_keys / step.tokens  # a matrix of scores has its masked half too
            parts["attention scores"] = formula.attention_dropout_bytes(
                estimate.sizes[POLICY], estimate.settings(POLICY), query_key_pairs=pairs
            )
        return parts

    def _sampling_parts(self) -> dict[str, float]:
        """Return the sampler's memory if every reply has its greatest length. With less, it runs fewer at a time."""
        options = self.options
        if not (is_reinforcement(options) and self.estimate.samples_on_device):
            return {}
        rollout = options.rollout
        copy = self._sampler_copy_bytes()
        held = int(self.estimate.state_on_device.total + copy)
        budget = rollout.cache_bytes or formula.default_cache_bytes(device_bytes=self.hardware.memory, held_bytes=held)
        tokens_in_a_step = self.survey.prompt_tokens + len(self.survey.batches[0]) * rollout.max_new_tokens
        cache: float = tokens_in_a_step * rollout.steps_per_episode * self.estimate.cache_bytes_per_token
        if self.hardware.device_type == "cuda":
            cache *= 1.25  # it allocates a quarter more than it needs, since a cache that grows needs new CUDA graphs
        return {"sampler's weights": copy, "KV cache": min(cache, budget)}

    def _sampler_copy_bytes(self) -> int:
        """Return the size of the sampler's own copy of the policy, which is whole and in the matmuls' type."""
        dtype = self.estimate.dtype
        whole = self.policy.num_parameters() * dtype.itemsize
        if self.layout.splits:
            return whole
        if self.hardware.device_type != "cuda":
            return 0
        if whole <= formula.SAMPLER_KEPT_SHARE * self.hardware.memory:
            return whole
        # Where a whole copy is too large to keep, the sampler copies only the weights that it has to cast.
        cast = [weight for weight in self.policy.parameters() if weight.is_floating_point() and weight.dtype != dtype]
        return sum(weight.numel() for weight in cast) * dtype.itemsize

    def _heap_gap_bytes(self, training: dict[str, float]) -> float:
        if self.options.quantize:
            return 0  # such a run keeps its large tensors out of the heap
        return formula.heap_gap_bytes(
            training.get("activations", 0), training["gradients"], checkpointing=self.options.activation_checkpointing
        )

    def _checkpoint_copy_bytes(self) -> float:
        """Return the size of the copy that a background save writes from while training goes on."""
        if not (self.options.save.background and self._saves_before_the_end()):
            return 0
        trained_weights = self.estimate.state.gradients  # they have the size of their gradients
        return trained_weights + self.estimate.state.optimizer

    def _saves_before_the_end(self) -> bool:
        options = self.options
        save = options.save
        steps = self.steps or math.inf
        if save.best or options.export.best or options.eval.patience or save.every_epochs:
            return True
        if save.every_steps and steps > save.every_steps:
            return True
        if not save.every_seconds:
            return False
        run_seconds = steps * (self.step_seconds or math.inf)
        return run_seconds > save.every_seconds
