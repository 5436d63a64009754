"""Every causal language model of the installed transformers, at its default config: which capabilities it gets.

    python benchmarks/models.py [TYPE ...] [--write docs/models.md]

Each verdict is then checked apart from the probe: on other samples and another micro-batch size, a tiny model's
gradient must be that of a plain loop. A type whose default config transformers itself cannot build is left out.
"""

import argparse
import multiprocessing
import sys
import warnings
from collections import defaultdict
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
from treadle.model.loading.source import find_model
from treadle.model.objective import TokenBatch
from treadle.model.paths import ModelPaths
from treadle.model.probing.probe import capabilities_of
from treadle.model.probing.tiny_config import VOCABULARY
from treadle.model.probing.tiny_model import tiny_model
from treadle.tasks.sft import CrossEntropy

CPU = torch.device("cpu")
MARK = "<!-- benchmarks/models.py writes what follows -->"


def gradient(model):
    flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in model.parameters()])
    model.zero_grad()
    return flat


def gradient_error(model, capabilities):
    random = np.random.default_rng(1)
    trunk = random.integers(1, VOCABULARY, 70)
    rows = [
        np.append(trunk[:shared], random.integers(1, VOCABULARY, own))
        for shared, own in ((70, 50), (70, 4), (70, 2), (40, 9), (9, 9), (0, 7))
    ]
    batch = TokenBatch.of([Example(n, (Sample(row, np.arange(len(row)) > 2),)) for n, row in enumerate(rows)])
    for row in map(torch.from_numpy, rows):
        logits = model(input_ids=row[None], use_cache=False).logits[0, 2:-1]
        (torch.nn.functional.cross_entropy(logits, row[3:], reduction="sum") / batch.token_count).backward()
    expected, models = (
        gradient(model),
        {"policy": LogProbModel(model, ModelPaths(capabilities=capabilities), dropout=False)},
    )
    batcher = MicroBatcher(models, 31 if capabilities.chunks else 1000)
    engine = Engine(models, batcher.forward, split=batcher.split, device="cpu", precision="float32")
    engine.run(ObjectiveBatch(batch, {"policy": CrossEntropy()}))
    return float((gradient(model) - expected).norm() / expected.norm())


def verdict(kind):
    """The type, its capabilities or None, why it lacks the rest, and its gradient's error."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"), fallbacks.unnoticed():
        try:
            skeleton = find_model({"model_type": kind}, weights=False).skeleton()
        except InputError as error:
            return kind, None, str(error), 0
        can = capabilities_of(skeleton, CPU)
        names = [*can.names, *["chunked head"] * can.head, *["sampling"] * (why_not_paged(skeleton, CPU) is None)]
        return kind, names, can.why_not, gradient_error(tiny_model(skeleton), can) if can.names else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--write", type=Path, help="the page whose table to replace")
    options = parser.parse_args()
    groups, wrong, sharing = defaultdict(list), [], 0
    with multiprocessing.get_context("fork").Pool() as pool:
        for kind, names, why_not, error in pool.imap_unordered(verdict, options.types):
            print(f"{kind:28}{'left out' if names is None else ', '.join(names):52}{error:8.1e}  {why_not}", flush=True)
            if names is not None:
                groups[", ".join(names) or "none", why_not.partition(" (")[0]].append(kind)
                wrong, sharing = wrong + [kind] * (not error < 1e-4), sharing + ("sharing" in names)
    total = sum(map(len, groups.values()))
    summary = f"In transformers {transformers.__version__}, {sharing} of {total} types share prefixes."
    print(summary, f"Wrong gradients: {', '.join(wrong) or 'none'}.")
    if options.write:
        ordered = sorted(groups.items(), key=lambda group: (-len(group[0][0]), -len(group[1])))
        rows = [f"| {names} | {', '.join(sorted(kinds))} | {why} |" for (names, why), kinds in ordered]
        table = "\n".join(["| Capabilities | Types | Why not more |", "|---|---|---|", *rows])
        options.write.write_text(f"{options.write.read_text().partition(MARK)[0]}{MARK}\n\n{summary}\n\n{table}\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
