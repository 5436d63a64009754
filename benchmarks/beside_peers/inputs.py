"""The rows of data of each workload. A reader takes the data folder and the number of rows that are needed."""

import csv
import json
import random
from itertools import islice

from benchmarks.beside_peers import tool_task

GSM8K = "gsm8k/train.jsonl"
PAIRS = "formats/dpo_en_demo.json"
WEB_TEXT = "formats/c4_demo.jsonl"
PLAYS = "tinyshakespeare/input.txt"
INTENTS = "banking77/train.csv"

SHOTS = 2
ANSWERS_IN_LONG_SAMPLE = 24
CHOICE_COUNT = 4
TEXT_CHARACTERS = 100_000  # These are enough for the windows of every pretraining row.
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "system": "system"}


def read_json_lines(file, count):
    with file.open() as lines:
        return [json.loads(line) for line in islice(lines, count)]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def asked_problems(folder, count):
    """Return the GSM8K problems that follow those which serve as examples."""
    return read_json_lines(folder / GSM8K, SHOTS + count)[SHOTS:]


def questions(folder, count):
    return [{"prompt": [user(problem["question"])]} for problem in asked_problems(folder, count)]


def two_shot_questions(folder, count):
    examples = []
    for problem in read_json_lines(folder / GSM8K, SHOTS):
        examples += [user(problem["question"]), assistant(problem["answer"])]
    return [{"prompt": examples + row["prompt"]} for row in questions(folder, count)]


def answers(folder, count):
    problems = asked_problems(folder, count)
    return [{"prompt": [user(row["question"])], "completion": [assistant(row["answer"])]} for row in problems]


def long_answers(folder, count):
    """Return rows whose prompt asks many problems at once, and whose completion answers them all."""
    problems = asked_problems(folder, count * ANSWERS_IN_LONG_SAMPLE)
    rows = []
    for start in range(0, len(problems), ANSWERS_IN_LONG_SAMPLE):
        joined = problems[start : start + ANSWERS_IN_LONG_SAMPLE]
        prompt = "\n\n".join(problem["question"] for problem in joined)
        completion = "\n\n".join(problem["answer"] for problem in joined)
        rows.append({"prompt": [user(prompt)], "completion": [assistant(completion)]})
    return rows


def choices(folder, count):
    """Return GSM8K problems that each have a list of numbers, of which one is the answer."""
    rows = []
    for number, problem in enumerate(read_json_lines(folder / GSM8K, count)):
        right_index = number % CHOICE_COUNT
        last_word = problem["answer"].rpartition(" ")[2]
        answer = int(last_word.replace(",", ""))
        numbers = [str(answer + 3 * (index - right_index)) for index in range(CHOICE_COUNT)]
        rows.append({"question": problem["question"], "choices": numbers, "answer": right_index})
    return rows


def read_intents(folder):
    with (folder / INTENTS).open(newline="") as file:
        return list(csv.DictReader(file))


def labelled_intents(folder, count):
    rows = random.Random(0).sample(read_intents(folder), count)
    return [{"text": row["text"], "label": row["category"]} for row in rows]


def labelled_answers(folder, count):
    """Return GSM8K problems with their answers, labelled by whether the result is even."""
    rows = []
    for problem in asked_problems(folder, count):
        label = "even" if problem["answer"][-1] in "02468" else "odd"
        rows.append({"text": f"{problem['question']}\n{problem['answer']}", "label": label})
    return rows


def intents(folder, count):
    rows = read_intents(folder)
    spread = rows[:: len(rows) // count][:count]  # The file is sorted by category.
    return [{"prompt": [user(row["text"])], "completion": [assistant(row["category"])]} for row in spread]


def from_sharegpt(message):
    return {"role": SHAREGPT_ROLES[message["from"]], "content": message["value"]}


def pairs(folder, count):
    rows = []
    for row in json.loads((folder / PAIRS).read_text())[:count]:
        prompt = [from_sharegpt(message) for message in row["conversations"]]
        chosen = [from_sharegpt(row["chosen"])]
        rejected = [from_sharegpt(row["rejected"])]
        rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return rows


def chats(folder, count):
    return [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs(folder, count)]


def labels(folder, count):
    rows = []
    for pair in pairs(folder, count // 2):
        rows.append({"prompt": pair["prompt"], "completion": pair["chosen"], "label": True})
        rows.append({"prompt": pair["prompt"], "completion": pair["rejected"], "label": False})
    return rows


def plays(folder, count):
    """Return one long document, which each side cuts into the same windows."""
    return [{"text": (folder / PLAYS).read_text()[:TEXT_CHARACTERS]}]


def web_text(folder, count):
    """Return many documents joined into one, which each side cuts into the same windows."""
    documents = [row["text"] for row in read_json_lines(folder / WEB_TEXT, count=None)]
    return [{"text": "\n\n".join(documents)[:TEXT_CHARACTERS]}]


def stories(folder, count):
    return [{"prompt": [user(f"Write a long story about this word: {word}.")]} for word in tool_task.WORDS[:count]]


def tool_examples(folder):
    return read_json_lines(folder / GSM8K, tool_task.SHOTS)


def tool_prompts(folder, count):
    return [{"prompt": tool_task.prompt(tool_examples(folder), word)} for word in tool_task.WORDS[:count]]


def pictures(folder, count):
    """Return rows that each ask about another picture of a fractal."""
    from PIL import Image

    question = {"type": "text", "text": "Describe this picture in a sentence."}
    rows = []
    for number in range(count):
        picture = Image.effect_mandelbrot(size=(512, 512), extent=(-2 + number / 9, -1, 1, 1), quality=50)
        rows.append({"prompt": [user([{"type": "image"}, question])], "images": [picture.convert("RGB")]})
    return rows


def picture_pairs(folder, count):
    chosen = [assistant([{"type": "text", "text": "A fractal in grey."}])]
    rejected = [assistant([{"type": "text", "text": "A dog on a beach."}])]
    return [row | {"chosen": chosen, "rejected": rejected} for row in pictures(folder, count)]


READERS = {
    "questions": questions,
    "two shots": two_shot_questions,
    "answers": answers,
    "long answers": long_answers,
    "choices": choices,
    "intents": intents,
    "labelled intents": labelled_intents,
    "labelled answers": labelled_answers,
    "pairs": pairs,
    "chats": chats,
    "labels": labels,
    "plays": plays,
    "web": web_text,
    "stories": stories,
    "tools": tool_prompts,
    "pictures": pictures,
    "picture pairs": picture_pairs,
}


def rows_of(workload, folder):
    """Return the rows of all the workload's batches."""
    read = READERS[workload.data]
    if workload.task in ("choices", "sample"):  # Every step of these repeats one batch.
        return read(folder, workload.batch_size) * workload.batch_count
    return read(folder, workload.batch_size * workload.batch_count)


def write_json_lines(rows, file):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def write_choice_task(rows, folder):
    """Write an lm-eval task named `sums` and its questions into the folder, and return the task's file."""
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": write_json_lines(rows, folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "brier_score"}],
    }
    task_file = folder / "sums.yaml"
    task_file.write_text(json.dumps(task))
    return str(task_file)
