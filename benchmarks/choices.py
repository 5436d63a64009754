"""Time a multiple-choice task from a local file, run by `--eval.benchmarks` and by lm-eval's own `hf` model.

    python benchmarks/choices.py --data gsm8k/train.jsonl

Each question has four numbers to choose from. Both times include loading the model.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import lm_eval
import lm_eval.models.huggingface  # Both sides are imported here, so that neither one's time includes its imports.
import yaml
from lm_eval.tasks import TaskManager

import treadle
import treadle.run.language

MODEL = "HuggingFaceTB/SmolLM2-135M"
CHOICE_COUNT = 4


def multiple_choice_row(problem, right_index):
    """Return a GSM8K problem with a list of numbers, of which the one at `right_index` is its answer."""
    last_word = problem["answer"].rpartition(" ")[2]
    answer = int(last_word.replace(",", ""))
    choices = [str(answer + 3 * (index - right_index)) for index in range(CHOICE_COUNT)]
    return {"question": problem["question"], "choices": choices, "answer": right_index}


def write_task(data, question_count, folder):
    """Write an lm-eval task and its questions into the folder, and return the path of the task's YAML file."""
    rows_file = folder / "rows.jsonl"
    with data.open() as lines, rows_file.open("w") as rows:
        for number, line in enumerate(islice(lines, question_count)):
            row = multiple_choice_row(json.loads(line), right_index=number % CHOICE_COUNT)
            print(json.dumps(row), file=rows)
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(rows_file)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "brier_score"}],
    }
    task_file = folder / "sums.yaml"
    task_file.write_text(yaml.safe_dump(task))
    return str(task_file)


def run_treadle(task_file):
    """Return the accuracy and the Brier score that treadle finds."""
    options = treadle.SFT(
        model=MODEL,
        precision="float32",
        eval=treadle.EvalOptions(benchmarks=[task_file]),
        log=treadle.LogOptions(level="warning"),
    )
    metrics = treadle.evaluate(options)
    return metrics["benchmark/sums/acc"], metrics["benchmark/sums/brier_score"]


def run_lm_eval(task_file, batch_size):
    """Return the accuracy and the Brier score that lm-eval's own model finds."""
    report = lm_eval.simple_evaluate(
        model="hf",
        model_args={"pretrained": MODEL, "dtype": "float32"},
        batch_size=batch_size,
        device="cpu",
        tasks=[task_file],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )
    metrics = report["results"]["sums"]
    return metrics["acc,none"], metrics["brier_score,none"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="Read GSM8K's JSON lines from this file.")
    parser.add_argument("--questions", type=int, default=40, help="Ask this many questions.")
    options = parser.parse_args()
    runs = {
        "treadle": run_treadle,
        "lm-eval, batches of 1": partial(run_lm_eval, batch_size=1),
        "lm-eval, batches of 16": partial(run_lm_eval, batch_size=16),
    }
    with tempfile.TemporaryDirectory() as folder:
        task_file = write_task(options.data, options.questions, Path(folder))
        for name, run in runs.items():
            start = time.perf_counter()
            accuracy, brier = run(task_file)
            seconds = time.perf_counter() - start
            print(f"{name:24}{seconds:7.1f} s  acc {accuracy:.4f}  Brier {brier:.6f}", flush=True)


if __name__ == "__main__":
    main()
