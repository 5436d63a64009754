"""Time decoding under a JSON schema, beside decoding without one.

    python benchmarks/structured.py

It prints the time for a token and the ratio of the two, for one reply and for 16 in a batch, and fails if a ratio is
above the target. No schema here can be complete within the limit, so both sides decode the same number of tokens at
the same batch size. Compiling each reply's grammar counts, and the prompt's prefill does not. The sides take turns, and
each figure is the median of the rounds.
"""

import argparse
import statistics
import sys
import time

from treadle.commands.loaded_model import LoadedModel
from treadle.data.formats.chat import prompt_tokens
from treadle.inference.grammar import json_grammar
from treadle.inference.requests import Request, Sampling

TARGET = 1.2
BATCH_SIZES = (1, 16)
PROMPT = "List the great rivers of the world in JSON, each with its name, its length in km and a line about it."
RIVER = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "length_km": {"type": "integer", "minimum": 1, "maximum": 9999},
        "continent": {"enum": ["Africa", "America", "Asia", "Australia", "Europe"]},
        "about": {"type": "string"},
    },
    "required": ["name", "length_km", "continent", "about"],
    "additionalProperties": False,
}
SCHEMAS = {
    "records": {"type": "array", "items": RIVER, "minItems": 1000},
    "free text": {"type": "string", "minLength": 100_000},  # It forces no token, so it never saves the output head.
}


def seconds_per_token(loaded, grammar, *, replies, tokens):
    prompt = prompt_tokens(loaded.tokenizer, [{"role": "user", "content": PROMPT}])
    sampling = Sampling(tokens, stop_tokens=loaded.stop_tokens if grammar else ())
    with loaded.sampler.open_engine() as engine:
        started = time.perf_counter()
        for seed in range(replies):
            engine.add_request(Request(prompt, seed, grammar=grammar), sampling)
        compiling = time.perf_counter() - started
        while not engine.step():  # The prefill ends with each reply's first token.
            pass
        decoded = 0
        started = time.perf_counter()
        while engine.has_requests:
            decoded += sum(len(output.new_tokens) for output in engine.step())
        decoding = time.perf_counter() - started
    assert decoded == replies * (tokens - 1), "A reply has ended early, so the sides did not do the same work."
    return (compiling + decoding) / decoded


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=96, help="in each reply")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()

    loaded = LoadedModel(flags.model, device="auto", precision="auto")
    grammars = {"no schema": ""} | {name: json_grammar(schema) for name, schema in SCHEMAS.items()}
    started = time.perf_counter()
    loaded.sampler.grammars(loaded.stop_tokens).check(grammars["records"])
    print(f"Reading the vocabulary, once for each process: {time.perf_counter() - started:.2f} s")

    ratios = []
    for replies in BATCH_SIZES:
        seconds_per_token(loaded, "", replies=replies, tokens=4)  # a warm-up
        times = {name: [] for name in grammars}
        for _ in range(flags.rounds):
            for name, grammar in grammars.items():
                times[name].append(seconds_per_token(loaded, grammar, replies=replies, tokens=flags.tokens))
        without = statistics.median(times["no schema"])
        for name in SCHEMAS:
            under = statistics.median(times[name])
            ratios.append(under / without)
            print(
                f"{replies:2} at once, {name:9}: {1000 * under:6.2f} ms a token, and {1000 * without:6.2f} ms with no "
                f"schema. Ratio {ratios[-1]:.2f} (target: at most {TARGET})"
            )
    if max(ratios) > TARGET:
        sys.exit("The target is missed.")


if __name__ == "__main__":
    main()
