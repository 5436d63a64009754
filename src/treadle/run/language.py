"""Runs a language task. `treadle.train` and `treadle.evaluate` start here, and so does each task's command.

`_train_on_rank` is the whole of a training run, in order: read the data, set up the task, load the models, and give
them to the loop in loop/trainer.py.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from treadle.distributed.mesh import Mesh
from treadle.engine.allocators import use_expandable_segments
from treadle.engine.hardware import choose_device
from treadle.errors import require
from treadle.inference.options import SyncOptions
from treadle.loop.callback import Callback
from treadle.loop.evaluation import measure
from treadle.model.backbone import POLICY
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.loading.source import ModelSource
from treadle.model.objective import Objective
from treadle.report.run_log import console_log
from treadle.rollout.user_code import UserFiles
from treadle.run import base_model
from treadle.run.base_model import model_source
from treadle.run.classifier_input import reading_as_trained
from treadle.run.evaluation import Evaluations, check_best_metric, open_scored_replies, with_stored_benchmark_settings
from treadle.run.evaluation_folder import make_evaluation_folder, write_metrics
from treadle.run.expert_balance import ExpertFrequencies, ExpertLoads, aux_loss_weight
from treadle.run.flag_effects import require_effects
from treadle.run.input_needs import input_needs
from treadle.run.inputs import new_task, open_inputs, with_loaded_objective
from treadle.run.launching import call_on_ranks
from treadle.run.lifecycle import Result, open_run
from treadle.run.loop_setup import LoopParts, run_loop
from treadle.run.model_files import ModelFiles
from treadle.run.models import load_models
from treadle.run.out_of_memory import restarting
from treadle.run.pins import Pins, starting_budget
from treadle.run.sizing.refusal import require_state_to_fit
from treadle.run.special_tokens import announce_trained_rows
from treadle.run.trained_model import LanguageResult
from treadle.tasks.context import Context
from treadle.tasks.options import LanguageOptions, has_training_data, is_reinforcement
from treadle.tasks.task import Task

logger = logging.getLogger(__name__)

_FROM_SCRATCH_LR = 1e-3
_LORA_LR_FACTOR = 10


def train(
    options: LanguageOptions, *, objective: Objective | None = None, callbacks: Sequence[Callback] = ()
) -> Result:
    """Run a task, or continue the run in `options.out`. `objective` takes the place of the task's own loss.

    After SIGTERM, SIGHUP or SIGINT, the run saves a checkpoint, and then raises SystemExit or KeyboardInterrupt.
    """
    has_saved_rollouts = is_reinforcement(options) and options.rollout.saved is not None
    require(has_training_data(options) or has_saved_rollouts, "--data.train is missing.")
    options = with_objective(options, objective)

    def start(options: LanguageOptions) -> Result:
        return call_on_ranks(options, partial(_train_on_rank, options, callbacks))

    result = restarting(start, options)  # If a rank runs out of memory, all ranks start again from the last checkpoint.
    if is_reinforcement(options) and options.rollout.only:
        return result  # Such a run only collects rollouts, so its result has no trained model.
    return LanguageResult.of(result, choose_device(options.device))


def _train_on_rank(options: LanguageOptions, callbacks: Sequence[Callback], mesh: Mesh) -> Result:
    """Take one rank through a whole run. Every rank runs this same code, and a single process is one rank."""
    with open_run(options, mesh) as run, ExitStack() as resources:
        options = with_stored_benchmark_settings(options, run)

        # 1. Find the model and its tokenizer, and tokenize the data. No weights are loaded until stage 4, so that bad
        # input is refused quickly.
        user_files = UserFiles()
        task_options = with_loaded_objective(options, user_files)
        task_options = replace(task_options, precision=run.precision)
        with run.timers("setup/data"):
            source, tokenizer, corpus = open_inputs(task_options, run)
        run.require_effects(input_needs(task_options, source, corpus))

        # 2. Create the task, which defines the loss and the models that the loss needs.
        context = Context(
            tokenizer=tokenizer,
            corpus=corpus,
            device=choose_device(options.device),
            mesh=mesh,
            resources=resources,
            state=run.state,
            timers=run.timers,
            check_stop=run.stop_request.check,
            folder=run.folder.path,
            callbacks=callbacks,
            commits=dict(run.pinned.get("commits", {})),
            files=user_files,
            updates_checksum=run.updates_checksum,
        )
        task = new_task(task_options, context, source)
        check_best_metric(task)
        scored_replies = open_scored_replies(task)

        # 3. If this is a resume, refuse other data or another model. Then work out how much is left to do.
        run.require_unchanged(task.identity() | base_model.identity(options, source))
        optim = run.set_schedule(task.steps_in, default_lr=_default_lr(task, source), exact_length=task.exact_length)
        model_files = ModelFiles(run, options, source, tokenizer, trains=task.trains)
        if run.nothing_to_do(model_files.exports_are_intact):
            return run.result()

        # 4. Load the weights of the task's models, and put them in the engine that updates them.
        require_state_to_fit(task, source)
        budget = starting_budget(run, task)
        with run.timers("setup/model"):
            models, batcher = load_models(task, source, optim, budget.tokens, aux_loss_weight(options, source))
        policy = batcher.models[POLICY]
        announce_trained_rows(policy.model, tokenizer)

        # 5. Get the source of the batches, and the evaluations. In RL, this starts the sampler.
        with run.timers("setup/sampler"):
            training = task.training(models)
            evaluations = Evaluations(task, models, training.evaluate, run.folder.path, scored_replies)

        # 6. Run the loop. It loads the checkpoint if there is one, trains, evaluates, saves, and at the end exports.
        pins = Pins(run, task, source, batcher, budget_flag=budget.flag)
        parts = LoopParts(
            engine=models.engine,
            source=training.source,
            valid=evaluations.of("valid"),
            test=evaluations.of("test"),
            benchmarks=evaluations.benchmarks,
            valid_identity=evaluations.identity,
            begin=model_files.write_at_start,
            check_result=training.check_result,
            before_save=model_files.write_before_save,
            export=partial(model_files.export, policy.model) if task.trains else None,
            micro_batch_size=lambda: batcher.budget,
            shrink=batcher.shrink,
            pinned=pins.values,
            callbacks={
                "given up": pins.given_up,
                **_expert_callbacks(policy, mesh),
                **training.callbacks,
                **evaluations.callbacks,
            },
        )
        resolved = replace(base_model.resolved(options, source), optim=optim, micro_batch_tokens=batcher.budget)
        blueprint = base_model.blueprint(options, source, policy.model)
        run_loop(run, resolved, parts, user_callbacks=callbacks, extra_record={"blueprint": blueprint})
        return run.result()


def with_objective(options: LanguageOptions, objective: Objective | None) -> LanguageOptions:
    """Return the options with the objective that was passed as an argument, if one was."""
    if objective is None:
        return options
    require(options.objective is None, "The objective is given twice: as an argument and in the options. Pass it once.")
    return replace(options, objective=objective)


def _default_lr(task: Task[LanguageOptions], source: ModelSource) -> float:
    """Return the peak learning rate for a run without `--optim.lr`."""
    if task.options.from_scratch:
        return _FROM_SCRATCH_LR
    if task.options.lora.rank:
        return task.default_rate(source) * _LORA_LR_FACTOR
    return task.default_rate(source)


def _expert_callbacks(policy: LogProbModel, mesh: Mesh) -> dict[str, Callback]:
    """Return the callbacks that track how a mixture of experts routes its tokens. A dense model gets none."""
    callbacks: dict[str, Callback] = {}
    if policy.balance:
        callbacks["experts"] = ExpertFrequencies(policy.balance, mesh)
    if mesh.layout.ep > 1:
        callbacks["expert loads"] = ExpertLoads(policy.model, mesh)
    return callbacks


def evaluate(options: LanguageOptions, *, objective: Objective | None = None) -> dict[str, float]:
    """Return the model's metrics on the validation and test data. Write them, and any replies, to `options.out`."""
    require(
        not _names_only_a_config(options),
        "--model is a config with no weights. To evaluate a run, pass its folder as --model.",
    )
    options = with_objective(options, objective)
    require_effects(options)
    options = _without_training_settings(options)
    return call_on_ranks(options, partial(_evaluate_on_rank, options))


def _names_only_a_config(options: LanguageOptions) -> bool:
    if isinstance(options.model, str | Path):
        return Path(options.model).expanduser().is_file()
    return isinstance(options.model, dict)


def _without_training_settings(options: LanguageOptions) -> LanguageOptions:
    """Return the options without what only training uses, so that a run's own config.yaml serves to evaluate it."""
    options = replace(options, from_scratch=False)
    holds_out_training_data = options.data.valid_share or options.data.test_share
    if not holds_out_training_data:
        options = replace(options, data=replace(options.data, train=None))
    if is_reinforcement(options):
        options = replace(options, rollout=options.rollout.in_process(), sync=SyncOptions())
    return options


def _evaluate_on_rank(options: LanguageOptions, mesh: Mesh) -> dict[str, float]:
    """Take one rank through an evaluation. It has the stages of `_train_on_rank`, but no run folder and no loop."""
    log_level = options.log.level if mesh.ranks.first else "error"
    with console_log(log_level), ExitStack() as resources:
        user_files = UserFiles()
        options = with_loaded_objective(options, user_files)
        source = model_source(options, None)
        with reading_as_trained(options.data, source) as data:
            source, tokenizer, corpus = open_inputs(replace(options, data=data), source=source)
        require(
            corpus.valid or corpus.test or options.eval.benchmarks,
            "There is nothing to evaluate on. Pass --data.valid, --data.test or --eval.benchmarks.",
        )

        device = choose_device(options.device)
        context = Context(
            tokenizer=tokenizer, corpus=corpus, device=device, mesh=mesh, resources=resources, files=user_files
        )
        task = new_task(options, context, source)
        scored_replies = open_scored_replies(task)
        use_expandable_segments(device)
        folder = mesh.ranks.run_on_first(partial(make_evaluation_folder, options.out))

        logger.info("Evaluating the weights of %s.", source.name)
        optim = replace(options.optim, schedule="constant")  # Any other schedule would need the length of a run.
        models, _ = load_models(task, source, optim, options.micro_batch_tokens, aux_loss_weight=0.0)

        evaluations = Evaluations(task, models, task.evaluator(models), folder, scored_replies)
        metrics = measure(models.engine, evaluations.of("valid"), "eval", options.seed)
        metrics |= measure(models.engine, evaluations.of("test"), "test", options.seed)
        metrics |= measure(models.engine, evaluations.benchmarks, "benchmark", options.seed)
        if folder:
            mesh.ranks.run_on_first(partial(write_metrics, folder, metrics))
        return metrics
