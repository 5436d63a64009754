"""`transformers`' Trainer as the peer of the rows that train a classifier."""

from benchmarks.beside_peers import machine
from benchmarks.beside_peers.sides import torch_peers
from benchmarks.beside_peers.trial import MOST_PASSES, Side
from benchmarks.beside_peers.workloads import LR


def side(job):
    """Every set-up pads each batch only to its longest text. Like treadle, the fastest may train without dropout."""
    precisions = [precision | {"group_by_length": True} for precision in torch_peers.PRECISIONS]
    return Side(
        name="Trainer",
        run=train,
        start={"precision": "float32"},
        factors=[precisions, [{"no_dropout": True}], torch_peers.EAGER_ATTENTION, [{"pad_to": 4}], torch_peers.COMPILE],
        defaults={"defaults": True, "precision": "float32"},
    )


def load_model(job, setup, label_count):
    import transformers

    config = transformers.AutoConfig.from_pretrained(job.model, num_labels=label_count)
    if "no_dropout" in setup:
        config.update({name: 0.0 for name, value in vars(config).items() if "dropout" in name and value})
    arguments = torch_peers.loading_arguments(setup)
    return transformers.AutoModelForSequenceClassification.from_pretrained(job.model, config=config, **arguments)


def training_arguments(job, setup, folder):
    import transformers

    return transformers.TrainingArguments(
        output_dir=str(folder),
        max_steps=MOST_PASSES * job.workload.batch_count,
        per_device_train_batch_size=job.workload.batch_size,
        learning_rate=LR,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=setup["precision"] == "mixed",
        torch_compile=setup.get("compile", False),
        train_sampling_strategy="group_by_length" if "group_by_length" in setup else "sequential",
        use_cpu=machine.device() == "cpu",
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
    )


def train(job, setup, folder, clock):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    labels = sorted({row["label"] for row in job.rows})
    rows = [{**tokenizer(row["text"], truncation=True), "label": labels.index(row["label"])} for row in job.rows]

    class Trainer(transformers.Trainer):
        tokens = 0  # These are the tokens of the last step, without its padding.

        def training_step(self, model, inputs, *arguments):
            self.tokens = int(inputs["attention_mask"].sum())
            return super().training_step(model, inputs, *arguments)

    class StepTimer(transformers.TrainerCallback):
        def on_train_begin(self, *arguments, **keywords):
            clock.begin()

        def on_step_end(self, args, state, control, **keywords):
            clock.end_step(tokens=trainer.tokens)
            control.should_training_stop = clock.is_done

    trainer = Trainer(
        model=load_model(job, setup, len(labels)),
        args=training_arguments(job, setup, folder),
        train_dataset=rows,
        data_collator=transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=setup.get("pad_to")),
        callbacks=[StepTimer()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.train()
    clock.trial.float32_masters = trainer.model.dtype == torch.float32
