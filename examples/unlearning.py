"""Write a whole task of your own: unlearning by NPO (arXiv 2404.05868), which forgets some rows and keeps the others.

python examples/unlearning.py [MODEL] [OUT]
treadle sft --objective examples/unlearning.py:Unlearn --model ... --data.train ...
"""

import sys

import torch
import torch.nn.functional as F

import treadle


class Unlearn:
    unit = "sample"  # The loss needs the log-prob of a whole reply.
    reference = True  # This puts the starting model's log-probs in batch.columns["reference"].
    columns = ("forget",)  # This puts that column of each token's row in batch.columns["forget"].
    beta = 0.1

    def from_logits(self, logits, teacher):
        """Return the entropy of each row of logits. It reaches `loss` as scores.from_logits, with its gradient."""
        return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)

    def loss(self, scores, batch):
        reference_logprobs = batch.columns["reference"][scores.index]
        _, log_ratio = scores.by_sample(scores.values - reference_logprobs)
        _, logprob = scores.by_sample(scores.values)
        _, tokens_to_forget = scores.by_sample(batch.columns["forget"][scores.index])
        forget = tokens_to_forget > 0
        npo_losses = -2 / self.beta * F.logsigmoid(-self.beta * log_ratio)
        losses = torch.where(forget, npo_losses, -logprob)
        metrics = {
            "forgotten": -log_ratio[forget].sum() / batch.example_count,
            "kept": log_ratio[~forget].sum() / batch.example_count,
            "entropy": scores.from_logits.sum() / batch.token_count,
        }
        return losses.sum() / batch.example_count, metrics


if __name__ == "__main__":
    rows = [{"prompt": f"What is {n} + {n}?", "completion": f"It is {2 * n}.", "forget": False} for n in range(8)]
    rows += [{"prompt": f"The code of door {n}?", "completion": "swordfish", "forget": True} for n in range(8)]
    options = treadle.SFT(
        model=sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct",
        out=sys.argv[2] if len(sys.argv) > 2 else "runs/unlearn",
        epochs=4,
        data=treadle.DataOptions(train=rows, valid=rows),
    )
    metrics = treadle.train(options, objective=Unlearn()).metrics
    forgotten = metrics["eval/forgotten"]
    kept = metrics["eval/kept"]
    print(f"Nats lost on what it forgets: {forgotten:.3f}; gained elsewhere: {kept:.3f}")
