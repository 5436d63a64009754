"""`treadle plan`: a run's memory, time and fast paths, from the model's config alone."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import psutil
import torch

from treadle import notices
from treadle.distributed.layout import Layout, choose_layout
from treadle.distributed.mesh import Mesh
from treadle.engine.hardware import choose_device
from treadle.errors import InputError, require
from treadle.inference.native.probe import fallback_reason as why_not_sampled
from treadle.model.forward.budget import FEWEST
from treadle.model.loading.source import find_model, own_tokenizer
from treadle.model.parallel.placement import obstacles
from treadle.report.run_log import console_log
from treadle.report.units import count, duration, gigabytes
from treadle.rollout.user_code import UserFiles
from treadle.run.base_model import model_source
from treadle.run.inputs import open_inputs, with_loaded_objective
from treadle.run.language import new_task
from treadle.run.sizing import memory, speed, workload
from treadle.run.sizing.hardware import Hardware
from treadle.run.sizing.sizes import Sizes
from treadle.tasks.options import LanguageOptions
from treadle.tasks.task import Context
from treadle.terminal import printable

_MOST_RANKS = 1024
_LORA_RANK = 16


@dataclass(frozen=True)
class Plan:
    """What a run would need. Bytes are those of one device; on a CPU, of the whole process."""

    peak_bytes: int
    fits: bool
    micro_batch_tokens: int
    steps: int | None  # None where there is no data, or its length is not known
    step_seconds: float | None  # an estimate; None for a device whose speed is not known
    capabilities: list[str]
    parameters: int
    trained_parameters: int
    memory: dict[str, int]  # the peak's bytes, by part
    remedies: list[str] = field(default_factory=list)  # where it does not fit: sets of flags that would


def plan(options: LanguageOptions, *, hardware: str | None = None) -> Plan:
    """Print and return what the run would need, on this machine or on the GPU that `hardware` names."""
    device = Hardware.named(hardware) if hardware else Hardware.here(choose_device(options.device))
    require(device.present or options.device in ("auto", "cuda"), "--hardware names a GPU, so leave out --device.")
    with console_log(options.log.level):
        options = with_loaded_objective(options, UserFiles())
        planner = _Planner(options, device)
        run = planner.sized(options)
        run.sizes.shard_on_fake_ranks()
        if run.sizes.source.towers:
            notices.warn("tower", "The plan counts the vision tower's weights, but not its activations or its time.")
        parts = {part: round(size) for part, size in run.parts.items()}
        result = Plan(
            peak_bytes=sum(parts.values()),
            fits=run.fits,
            micro_batch_tokens=run.budget,
            steps=run.steps,
            step_seconds=run.step_seconds,
            capabilities=_capabilities(run.sizes),
            parameters=run.sizes.source.skeleton().num_parameters(),
            trained_parameters=run.sizes.policy.num_parameters(only_trainable=True),
            memory=parts,
            remedies=[] if run.fits else list(planner.remedies(run)),
        )
    print(printable("\n".join(f"{label:<14}{text}" for label, text in _lines(result, run))))
    return result


class _SizedRun:
    """One set of options, counted when its memory is first asked for."""

    def __init__(self, sizes: Sizes, process: int) -> None:
        self.sizes, self._process = sizes, process
        options, task = sizes.options, sizes.task
        self.steps = options.steps or (task.steps_in(options.epochs or 1) if task.context.corpus.train else None)
        self.usable = sizes.hardware.usable(sizes.layout)

    @cached_property
    def budget(self) -> int:
        return self.sizes.options.micro_batch_tokens or self.sizes.default_budget()

    @cached_property
    def batches(self) -> workload.Batches:
        return workload.survey(self.sizes.task, self.steps)

    @cached_property
    def work(self) -> workload.Workload:
        can, by_example = self.sizes.capabilities, self.sizes.task.objective.unit == "example"
        cut = can.chunks and self.sizes.layout.pp == 1
        return workload.workload(self.batches, self.budget, by_example=by_example, grain=can.grain, cut=cut)

    @cached_property
    def parts(self) -> memory.Parts:
        return memory.peak(self.sizes, self.batches, self.work, process=self._process, saves=self._saves_early())

    @property
    def host_bytes(self) -> float:
        return memory.on_host(self.sizes, process=self._process, saves=self._saves_early())

    @cached_property
    def step_seconds(self) -> float | None:
        return speed.step_seconds(self.sizes, self.batches, self.work)

    def _saves_early(self) -> bool:
        options, steps = self.sizes.options, self.steps or math.inf
        save, keeps_best = options.save, options.save.best or options.export.best or options.eval.patience
        timed = save.every_seconds and steps * (self.step_seconds or math.inf) > save.every_seconds
        return bool(keeps_best or timed or save.every_epochs or steps > (save.every_steps or math.inf))

    @property
    def fits(self) -> bool:
        standing = self.sizes.on_device.total + self.sizes.gathered  # which needs no count
        return standing <= self.usable and sum(self.parts.values()) <= self.usable


class _Planner:
    """Reads the config and the data once, and sizes the run under any options that leave those as they are."""

    def __init__(self, options: LanguageOptions, hardware: Hardware) -> None:
        try:
            source = model_source(options)
        except InputError as error:
            try:  # a config, or a folder with no weights yet
                source = find_model(options.model, revision=options.revision, weights=False)  # type: ignore[arg-type]
            except InputError:
                raise error from None
        if options.data.train is None and options.tokenizer is None and own_tokenizer(source) is None:
            options = replace(options, tokenizer="bytes")  # it has nothing to tokenize
        self._inputs = open_inputs(replace(options, data=replace(options.data, valid=None, test=None)), source=source)
        self._hardware, self._obstacle = hardware, obstacles(source.skeleton)
        self._process = psutil.Process().memory_info().rss

    def sized(self, options: LanguageOptions) -> _SizedRun:
        source, tokenizer, corpus = self._inputs
        device, mesh = torch.device(self._hardware.kind), Mesh()
        # A layout that is given in full may be for several machines, so this one's GPUs are not counted.
        here = device if self._hardware.present and options.parallel.dp is None else torch.device("cpu")
        mesh.layout = choose_layout(options.parallel, here, self._obstacle)
        task = new_task(options, Context(tokenizer, corpus, device, mesh, ExitStack(), planning=True), source)
        return _SizedRun(Sizes(task, source, self._hardware), self._process)

    def remedies(self, run: _SizedRun) -> Iterator[str]:
        """The cheapest flags that fit the same devices; and where those change the training, the fewest GPUs too."""
        options, lora = run.sizes.options, run.sizes.options.lora
        if flags := self._lighter(options):
            yield flags
            return
        if not (lora.rank or options.from_scratch or run.sizes.source.adapter_rank):
            eight_bits = replace(options.optim, name="adamw8bit")
            if options.optim.name == "adamw" and run.sizes.layout.tp == 1:
                yield from self._first_fitting({"--optim.name adamw8bit": replace(options, optim=eight_bits)})
            adapted = {f"--lora.rank {_LORA_RANK}": replace(options, lora=replace(lora, rank=_LORA_RANK))}
        else:
            adapted = {"": options} if lora.rank else {}
        if run.sizes.layout.tp == 1 and not options.quantize:
            adapted |= {f"{flags} --quantize nf4": replace(each, quantize="nf4") for flags, each in adapted.items()}
        yield from self._first_fitting(adapted)
        ranks = 2 * run.sizes.layout.dp
        while self._hardware.kind == "cuda" and ranks <= _MOST_RANKS:
            with suppress(InputError):  # the model cannot be sharded
                sharded = self._lighter(replace(options, parallel=replace(options.parallel, dp=ranks)))
                if sharded is not None:
                    yield f"--parallel.dp {ranks} {sharded}".strip()
                    return
            ranks *= 2

    def _first_fitting(self, choices: dict[str, LanguageOptions]) -> Iterator[str]:
        for flags, options in choices.items():
            if (more := self._lighter(options)) is not None:
                yield f"{flags} {more}".strip()
                return

    def _lighter(self, options: LanguageOptions) -> str | None:
        """Flags that fit and change only the speed; an empty string if the options fit as they are."""
        steps: list[tuple[str, dict[str, Any]]] = [("", {})]
        if self._hardware.kind == "cpu" and options.save.background:
            steps.append(("--save.background false", {"save": replace(options.save, background=False)}))
        if not options.activation_checkpointing:
            steps.append(("--activation_checkpointing", {"activation_checkpointing": True}))
        flags: list[str] = []
        for flag, change in steps:
            options, flags = replace(options, **change), [*flags, flag]
            run = self.sized(replace(options, micro_batch_tokens=None))
            if run.sizes.on_device.total + run.sizes.gathered > run.usable:
                return None
            if run.fits and (run.budget > FEWEST or flag == steps[-1][0]):  # the smallest micro-batches are slow
                resized = [f"--micro_batch_tokens {run.budget}"] * (options.micro_batch_tokens is not None)
                return " ".join([*flags, *resized]).strip()
        return None


def _capabilities(sizes: Sizes) -> list[str]:
    can = replace(sizes.capabilities, chunks=sizes.capabilities.chunks and sizes.layout.pp == 1)
    samples = not sizes.task.scalar_head and why_not_sampled(sizes.policy, torch.device("cpu")) is None
    return [*can.names, "sharding", *["sampling"] * samples]


def _lines(plan: Plan, run: _SizedRun) -> Iterator[tuple[str, str]]:
    sizes, hardware = run.sizes, run.sizes.hardware
    trained = f"{count(plan.parameters)} parameters, {count(plan.trained_parameters)} of them trained"
    yield "model", f"{type(sizes.policy).__name__}, {trained}"
    ranks = f", with {sizes.layout}" if sizes.layout != Layout() else ""
    yield "hardware", f"{hardware.name} in {str(sizes.dtype).removeprefix('torch.')}{ranks}"
    if not sizes.task.context.corpus.train:
        yield "data", f"none given, so every sample is taken to have {workload.assumed_length(sizes.task):,} tokens"
    yield "steps", "not known" if plan.steps is None else f"{plan.steps:,}"
    yield "micro-batch", f"{plan.micro_batch_tokens:,} tokens, about {math.ceil(run.work.micro_batches)} in a step"
    verdict = "fits" if plan.fits else "does not fit"
    yield "memory", f"{gigabytes(plan.peak_bytes)} of {gigabytes(run.usable)} on each rank: it {verdict}"
    yield from (("", f"{gigabytes(size):>9}  {part}") for part, size in plan.memory.items())
    if not plan.fits:
        yield from (("would fit", flags) for flags in plan.remedies or ["nothing that was tried; take a smaller model"])
    if hardware.kind == "cuda":
        yield "host memory", f"{gigabytes(run.host_bytes)} for each rank (an estimate)"
    if sizes.layout.size > 1:
        yield "traffic", f"{gigabytes(speed.traffic(sizes, run.work))} sent by each rank in a step (an estimate)"
    if plan.step_seconds is not None:
        whole = f", {duration(plan.steps * plan.step_seconds)} in all" if plan.steps else ""
        yield "time", f"{duration(plan.step_seconds)} a step{whole} (an estimate, not a measurement)"
    yield "capabilities", ", ".join(plan.capabilities)
    if sizes.capabilities.why_not:
        yield "fallback", sizes.capabilities.why_not
