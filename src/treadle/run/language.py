"""`train` and `evaluate`: a language task put together, from its options to its data, models, engine and loop."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from treadle import notices
from treadle.checkpoint.format import Checkpoint
from treadle.checkpoint.restore import TOKENIZER, restore
from treadle.distributed.launch import spread
from treadle.distributed.layout import Layout, choose_layout, given_ranks
from treadle.distributed.mesh import Mesh
from treadle.engine.hardware import choose_device, return_freed_memory, use_expandable_segments
from treadle.errors import require
from treadle.inference.options import SyncOptions
from treadle.loop.callback import Callback
from treadle.loop.evaluation import measure
from treadle.model.backbone import Model
from treadle.model.cpu.kernels.probe import kernels_work
from treadle.model.loading.export import is_intact, publish
from treadle.model.loading.lora import has_lora
from treadle.model.loading.source import ModelSource
from treadle.model.loading.tokenizer import save_tokenizer
from treadle.model.objective import Objective
from treadle.model.options import ExportOptions
from treadle.model.parallel.placement import obstacles
from treadle.report.library_bars import library_bars
from treadle.report.run_log import console_log
from treadle.rollout.user_code import UserFiles
from treadle.run import base_model, corrected_data
from treadle.run.evaluation import Evaluations, results_folder, write_metrics
from treadle.run.expert_balance import ExpertFrequencies, ExpertLoads, aux_loss_weight
from treadle.run.given_up import GivenUpCode
from treadle.run.inputs import open_inputs, task_class, with_loaded_objective
from treadle.run.lifecycle import LoopParts, Result, Run, open_run, require_validation
from treadle.run.models import load_models
from treadle.run.out_of_memory import restarting
from treadle.run.results import write_adapter, write_model
from treadle.run.sizing.sizes import require_room
from treadle.run.special_tokens import announce_rows
from treadle.run.trained_model import LanguageResult
from treadle.tasks.options import LanguageOptions, is_reinforcement
from treadle.tasks.task import POLICY, Context, Task

logger = logging.getLogger(__name__)

T = TypeVar("T")
_SCRATCH_LR, _LORA_FACTOR = 1e-3, 10


def train(
    options: LanguageOptions, *, objective: Objective | None = None, callbacks: Sequence[Callback] = ()
) -> Result:
    """Run a task, or continue the run in `options.out`. `objective` takes the place of the task's own loss.

    After SIGTERM, SIGHUP or SIGINT, it saves, and then raises SystemExit or KeyboardInterrupt.
    """
    saved_rollouts = is_reinforcement(options) and options.rollout.saved is not None
    require(options.data.train is not None or saved_rollouts, "--data.train is missing.")

    def start(options: LanguageOptions) -> Result:
        return _on_ranks(options, partial(_train, _with_objective(options, objective), callbacks))

    result = restarting(start, options)
    if is_reinforcement(options) and options.rollout.only:
        return result
    return LanguageResult.of(result, choose_device(options.device))


def evaluate(options: LanguageOptions, *, objective: Objective | None = None) -> dict[str, float]:
    """The model's metrics on the validation and test data. They and any replies are also written to `options.out`."""
    given = options.model
    weightless = isinstance(given, dict) or (isinstance(given, str | Path) and Path(given).expanduser().is_file())
    require(not weightless, "--model is a config with no weights. To evaluate a run, pass its folder as --model.")
    options = replace(options, from_scratch=False)  # it comes with a run's own config.yaml
    if not (options.data.valid_share or options.data.test_share):
        options = replace(options, data=replace(options.data, train=None))
    if is_reinforcement(options):
        options = replace(options, rollout=options.rollout.in_process(), sync=SyncOptions())
    return _on_ranks(options, partial(_evaluate, _with_objective(options, objective)))


def _with_objective(options: LanguageOptions, objective: Objective | None) -> LanguageOptions:
    require(objective is None or options.objective is None, "The objective is given twice. Pass it only once.")
    return options if objective is None else replace(options, objective=objective)


def _on_ranks(options: LanguageOptions, work: Callable[[Mesh], T]) -> T:
    with library_bars(options.log.level):
        return _in_layout(options, work)


def _in_layout(options: LanguageOptions, work: Callable[[Mesh], T]) -> T:
    """Choose the parallel layout, and call `work` on each of its ranks."""
    device = choose_device(options.device)
    if options.model_in_memory:
        _require_one_process(options, device)
        return work(Mesh())
    of_model = obstacles(partial(base_model.skeleton, options))

    def obstacle(layout: Layout) -> str | None:
        if layout.splits and getattr(options, "offload", False):
            return "--offload moves whole models, and shards have --parallel.offload"
        return of_model(layout)

    workers = options.rollout.workers if is_reinforcement(options) and not options.rollout.ray_address else 0
    layout = choose_layout(options.parallel, device, obstacle, spare_gpus=workers)
    return spread(layout, device, options.parallel.timeout, work)


def _require_one_process(options: LanguageOptions, device: torch.device) -> None:
    parallel, remedy = options.parallel, "Save it with save_pretrained(), and pass its folder as the model"
    require(
        max(parallel.dp or 1, parallel.cp, parallel.ep, parallel.replicas, parallel.tp, parallel.pp, given_ranks() or 1)
        == 1
        and not parallel.offload,
        f"A model in memory trains whole, in this process: other ranks and shards are loaded from files. {remedy}.",
    )
    if parallel.dp is None and device.type == "cuda" and torch.cuda.device_count() > 1:
        notices.warn("one GPU", f"A model in memory trains on one GPU. {remedy} to use them all.")


def _train(options: LanguageOptions, callbacks: Sequence[Callback], mesh: Mesh) -> Result:
    with open_run(options, mesh) as run, ExitStack() as resources:
        loaded = with_loaded_objective(options, files := UserFiles())
        with run.timers("setup/data"):
            source, tokenizer, corpus = open_inputs(loaded, run)
        device = choose_device(options.device)
        commits = dict(run.pinned.get("commits", {}))
        of_run = (run.state, run.timers, run.stop_request.check, run.folder.path, callbacks, commits, files, run.basis)
        task = new_task(loaded, Context(tokenizer, corpus, device, mesh, resources, *of_run), source)
        _check_best_metric(task)
        run.check(task.identity() | base_model.identity(options, source))
        lr = _SCRATCH_LR if options.from_scratch else task.default_lr * (_LORA_FACTOR if options.lora.rank else 1)
        optim = run.schedule(task.steps_in, lr, exact=task.exact_length)
        exports = ["model"] * options.export.merged + ["adapter"] * bool(options.lora.rank) if task.trains else []
        if run.nothing_to_do(lambda: all(is_intact(run.folder.path / name) for name in exports)):
            return run.result()

        require_room(task, source)
        hardware = f"{device.type} {mesh.layout}"
        # The budget that the run had, unless the flag has changed: it may have fallen when memory ran out.
        asked, budget = run.pinned.get("micro_batch_tokens", (None, None))
        if options.micro_batch_tokens not in (None, asked) or run.pinned.get("hardware") != hardware:
            asked = budget = options.micro_batch_tokens
        with run.timers("setup/model"):
            models, batcher = load_models(task, source, optim, budget, aux_loss_weight(options, source))
        policy, kernels = batcher.models[POLICY], _uses_kernels(run, device, hardware)
        announce_rows(policy.model, tokenizer)
        with run.timers("setup/sampler"):
            training = task.training(models)
            evaluations = Evaluations(task, models, training.evaluate, run.folder.path)

        own_base, from_memory = base_model.needs_copy(options, source), options.model_in_memory
        keep_base = partial(base_model.write_copy_from_memory, options.model, tokenizer, run.folder.path)
        pinned = {"origin": base_model.pin(options, source, run), "hardware": hardware, "kernels": kernels}
        pinned["commits"] = commits
        experts = {"experts": ExpertFrequencies(policy.balance, mesh)} if policy.balance else {}
        loads = {"expert loads": ExpertLoads(policy.model, mesh)} if mesh.layout.ep > 1 else {}
        given_up = GivenUpCode(batcher, run.pinned, hardware, options.compile)

        def pins() -> dict[str, Any]:
            return pinned | corrected_data.pin(run) | given_up.pin() | {"micro_batch_tokens": [asked, batcher.budget]}

        parts = LoopParts(
            models.engine,
            training.source,
            valid=evaluations.of("valid"),
            test=evaluations.of("test"),
            valid_identity=evaluations.identity,
            begin=partial(_write_start, run, tokenizer, source if own_base and not from_memory else None),
            before_save=cache(keep_base) if own_base and from_memory else lambda: None,
            export=partial(_export, run, policy.model, tokenizer, options.export) if task.trains else None,
            micro_batch_size=lambda: batcher.budget,
            shrink=batcher.shrink,
            pinned=pins,
            benchmarks=evaluations.benchmarks,
            callbacks={"given up": given_up, **experts, **loads, **training.callbacks, "replies": evaluations},
        )
        resolved = replace(base_model.resolved(options, source), optim=optim, micro_batch_tokens=batcher.budget)
        run.train(resolved, parts, callbacks, {"blueprint": base_model.blueprint(options, source, policy.model)})
        return run.result()


def _evaluate(options: LanguageOptions, mesh: Mesh) -> dict[str, float]:
    with console_log(options.log.level if mesh.ranks.first else "error"), ExitStack() as resources:
        options = with_loaded_objective(options, files := UserFiles())
        source, tokenizer, corpus = open_inputs(options)
        require(
            corpus.valid or corpus.test or options.eval.benchmarks,
            "There is nothing to evaluate on. Pass --data.valid, --data.test or --eval.benchmarks.",
        )
        context = Context(tokenizer, corpus, choose_device(options.device), mesh, resources, files=files)
        task = new_task(options, context, source)
        use_expandable_segments(context.device)
        folder = mesh.ranks.decide(partial(results_folder, options.out))
        logger.info("Evaluating the weights of %s.", source.name)
        optim = replace(options.optim, schedule="constant")
        models, _ = load_models(task, source, optim, options.micro_batch_tokens, aux_loss_weight=0.0)
        evaluations = Evaluations(task, models, task.evaluator(models), folder)
        metrics = measure(models.engine, evaluations.of("valid"), "eval", options.seed)
        metrics |= measure(models.engine, evaluations.of("test"), "test", options.seed)
        metrics |= measure(models.engine, evaluations.benchmarks, "benchmark", options.seed)
        if folder:
            mesh.ranks.decide(partial(write_metrics, folder, metrics))
        return metrics


def new_task(options: LanguageOptions, context: Context, source: ModelSource) -> Task[LanguageOptions]:
    """The task, once it is known that the model suits it."""
    task = task_class(options)(options, context)
    require(
        task.scalar_head or not source.scalar, f"--model {source.name} is a reward model, which predicts no tokens."
    )
    require(
        options.lora.rank in (0, source.adapter_rank) or source.adapter_rank is None,
        f"--model is an adapter of rank {source.adapter_rank}. Pass that as --lora.rank to train it further, "
        "or 0 to merge it and train the whole model.",
    )
    return task


def _check_best_metric(task: Task[LanguageOptions]) -> None:
    best, valid = task.options.save.best, task.context.corpus.valid
    require_validation(task.options, given=bool(valid))
    if best and task.options.objective is None:  # the metrics of a user's objective are not known beforehand
        known = ["/".join(filter(None, ("eval", name, key))) for name in valid for key in task.eval_metrics]
        require(
            any(f"{best}/".startswith(f"{key}/") for key in known),
            f"--save.best: no evaluation gives {best}. There are: {', '.join(known)}.",
        )


def _uses_kernels(run: Run, device: torch.device, hardware: str) -> bool:
    """Whether our CPU kernels are in use. Warns where that has changed on one machine, as with a missing compiler."""
    now = device.type == "cpu" and all(run.mesh.ranks.gather(kernels_work()))
    if run.pinned.get("hardware") == hardware and run.pinned["kernels"] not in (None, now):
        logger.warning(
            "This run was saved %s treadle's CPU kernels, and goes on %s them. It will differ by rounding from a run "
            "left alone.",
            *(("without", "with") if now else ("with", "without")),
        )
    return now


def _write_start(run: Run, tokenizer: Any, base: ModelSource | None) -> None:
    """Keep the tokenizer, and any `base`, in the run's folder, so that its checkpoints can always be exported."""
    if run.mesh.ranks.first:
        publish(run.folder.path / TOKENIZER, partial(save_tokenizer, tokenizer))
        if base:
            base_model.write_copy(base, tokenizer, run.folder.path)


def _export(run: Run, policy: Model, tokenizer: Any, options: ExportOptions, checkpoint: Checkpoint) -> None:
    """Write model/, and under LoRA adapter/. A model that is sharded or rounded is read back from the checkpoint."""
    return_freed_memory()
    is_exact = not (run.mesh.layout.splits or policy.storage.rounds_frozen)
    model = policy if is_exact else restore(checkpoint, lazy=True)
    if has_lora(model):
        write_adapter(model, tokenizer, checkpoint, run.folder.path / "adapter", options.dtype)
    if options.merged:
        write_model(model, tokenizer, checkpoint, run.folder.path / "model", options.dtype)
