"""`treadle plan`'s memory beside the measured peak of the same run, each in a process of its own. Target: within 15%.

python benchmarks/plan_memory.py --data GSM8K.jsonl --pairs dpo_en_demo.json
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RL = "--reward {benchmarks}/beside_trl.py:varying_reward --data.chat_prompts --batch_size 2 --rollout.max_new_tokens 48"
CASES = {
    "sft": "sft --data.train {data} --batch_size 8",
    "lora": "sft --data.train {data} --batch_size 8 --lora.rank 16",
    "dpo": "dpo --data.train {pairs} --batch_size 2",
    "grpo": "grpo --data.train {data} " + RL,
}


def treadle(*arguments):
    """The command's output, and its peak of resident memory in bytes."""
    process = subprocess.Popen([sys.executable, "-m", "treadle", *arguments], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"treadle {' '.join(arguments)} failed.")
    return output, usage.ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)} (default: all)")
    parser.add_argument("--data", required=True)
    parser.add_argument("--pairs", required=True)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--steps", type=int, default=3)
    given = parser.parse_args()
    print("| Run | Planned GB | Measured GB | Error | Planned s a step | Measured |\n|---|---|---|---|---|---|")
    for name in given.cases or CASES:
        with tempfile.TemporaryDirectory() as out:
            flags = [word.format(**vars(given), benchmarks=Path(__file__).parent) for word in CASES[name].split()]
            flags += ["--model", given.model, "--steps", str(given.steps), "--precision", given.precision]
            flags += ["--out", out, "--log.level", "error"]
            plan = json.loads(treadle("plan", *flags, "--json")[0].splitlines()[-1])
            planned, measured = plan["peak_bytes"], treadle(*flags)[1]
            seconds = json.loads(Path(out, "summary.json").read_text())["totals"]["step_seconds"] / given.steps
        sizes = f"{planned / 1e9:.2f} | {measured / 1e9:.2f} | {planned / measured - 1:+.0%}"
        print(f"| `{name}` | {sizes} | {plan['step_seconds']:.1f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
