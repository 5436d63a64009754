"""List the capabilities that each causal language model of the installed transformers gets, at its default config.

    python benchmarks/models.py [TYPE ...] [--write docs/reference/models.md]

Each verdict is then checked apart from the probe: on other samples and another micro-batch size, a tiny model's
gradient must be that of a plain loop. A type whose default config transformers itself cannot build is left out.
"""

import argparse
import multiprocessing
import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from treadle import fallbacks
from treadle.data.sample import Example, Sample
from treadle.engine.engine import Engine
from treadle.errors import InputError
from treadle.inference.sampling.probe import why_not_paged
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.forward.micro_batcher import MicroBatcher, ObjectiveBatch
from treadle.model.forward.paths import ModelPaths
from treadle.model.loading.source import find_model
from treadle.model.objective import TokenBatch
from treadle.model.preparing.capability_probe import capabilities_of
from treadle.model.probing.tiny_config import VOCABULARY
from treadle.model.probing.tiny_model import tiny_model
from treadle.tasks.sft import CrossEntropy

CPU = torch.device("cpu")
MARK = "<!-- benchmarks/models.py writes what follows -->"
TOLERANCE = 1e-4
# Each row takes the first number of tokens from a prefix that all rows share, and the second number are its own.
ROW_LENGTHS = ((70, 50), (70, 4), (70, 2), (40, 9), (9, 9), (0, 7))
FIRST_SCORED_TOKEN = 3


@dataclass(frozen=True)
class Verdict:
    model_type: str
    capabilities: list[str] | None  # None if the type is left out
    why_not_more: str
    gradient_error: float = 0.0


def take_gradient(model):
    """Return all of the model's gradients as one vector, and clear them."""
    parts = []
    for weight in model.parameters():
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        parts.append(gradient.flatten())
    model.zero_grad()
    return torch.cat(parts)


def random_rows():
    rng = np.random.default_rng(1)
    prefix = rng.integers(1, VOCABULARY, size=70)
    rows = []
    for shared_length, own_length in ROW_LENGTHS:
        own_tokens = rng.integers(1, VOCABULARY, size=own_length)
        rows.append(np.append(prefix[:shared_length], own_tokens))
    return rows


def batch_of(rows):
    examples = []
    for number, row in enumerate(rows):
        scored = np.arange(len(row)) >= FIRST_SCORED_TOKEN
        examples.append(Example(number, (Sample(row, scored),)))
    return TokenBatch.of(examples)


def plain_loop_gradient(model, rows, token_count):
    for row in rows:
        tokens = torch.from_numpy(row)
        logits = model(input_ids=tokens[None], use_cache=False).logits[0]
        targets = tokens[FIRST_SCORED_TOKEN:]
        loss = torch.nn.functional.cross_entropy(logits[FIRST_SCORED_TOKEN - 1 : -1], targets, reduction="sum")
        (loss / token_count).backward()
    return take_gradient(model)


def treadle_gradient(model, batch, capabilities):
    models = {"policy": LogProbModel(model, ModelPaths(capabilities=capabilities), dropout=False)}
    micro_batch_tokens = 31 if capabilities.chunks else 1000
    batcher = MicroBatcher(models, micro_batch_tokens)
    engine = Engine(models, batcher.forward, split=batcher.split, device="cpu", precision="float32")
    engine.run(ObjectiveBatch(batch, {"policy": CrossEntropy()}))
    return take_gradient(model)


def gradient_error(model, capabilities):
    """Return the relative distance between treadle's gradient, with these capabilities, and a plain loop's."""
    rows = random_rows()
    batch = batch_of(rows)
    expected = plain_loop_gradient(model, rows, batch.token_count)
    actual = treadle_gradient(model, batch, capabilities)
    return float((actual - expected).norm() / expected.norm())


def judge(model_type):
    """Probe one type of model, and check its gradient if it gets any capability."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"), fallbacks.not_recording_paths():
        try:
            skeleton = find_model({"model_type": model_type}, weights=False).skeleton()
        except InputError as refusal:
            return Verdict(model_type, capabilities=None, why_not_more=str(refusal))
        capabilities = capabilities_of(skeleton, CPU)
        names = list(capabilities.names)
        if capabilities.head:
            names.append("chunked head")
        if why_not_paged(skeleton, CPU) is None:
            names.append("sampling")
        error = 0.0
        if capabilities.names:
            error = gradient_error(tiny_model(skeleton), capabilities)
        return Verdict(model_type, capabilities=names, why_not_more=capabilities.why_not, gradient_error=error)


def print_verdict(verdict):
    names = "left out" if verdict.capabilities is None else ", ".join(verdict.capabilities)
    print(f"{verdict.model_type:28}{names:52}{verdict.gradient_error:8.1e}  {verdict.why_not_more}", flush=True)


def markdown_table(verdicts):
    """Return a table with a row for all types that get the same capabilities for the same reason."""
    groups = defaultdict(list)
    for verdict in verdicts:
        names = ", ".join(verdict.capabilities) or "none"
        reason = verdict.why_not_more.partition(" (")[0]  # The details in brackets differ from type to type.
        groups[names, reason].append(verdict.model_type)

    def longest_and_largest_first(group):
        (names, _), model_types = group
        return -len(names), -len(model_types)

    lines = ["| Capabilities | Types | Why not more |", "|---|---|---|"]
    for (names, reason), model_types in sorted(groups.items(), key=longest_and_largest_first):
        lines.append(f"| {names} | {', '.join(sorted(model_types))} | {reason} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", type=Path, help="Replace the table of models in this page.")
    options = parser.parse_args()
    verdicts = []
    with multiprocessing.get_context("fork").Pool() as pool:
        for verdict in pool.imap_unordered(judge, options.types):
            print_verdict(verdict)
            if verdict.capabilities is not None:
                verdicts.append(verdict)

    sharing = [verdict for verdict in verdicts if "sharing" in verdict.capabilities]
    # An error of NaN is wrong too, which `>=` would miss.
    wrong = [verdict.model_type for verdict in verdicts if not verdict.gradient_error < TOLERANCE]
    summary = f"In transformers {transformers.__version__}, {len(sharing)} of {len(verdicts)} types share prefixes."
    print(summary, f"Wrong gradients: {', '.join(wrong) or 'none'}.")
    if options.write:
        introduction = options.write.read_text().partition(MARK)[0]
        options.write.write_text(f"{introduction}{MARK}\n\n{summary}\n\n{markdown_table(verdicts)}\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
