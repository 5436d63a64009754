"""Train with a loss of your own: the focal loss, which gives less weight to tokens that are already easy.

python examples/custom_loss.py [MODEL] [OUT]
"""

import sys

import treadle


class Focal:
    unit = "token"  # No token's loss depends on another's, so a batch may be cut anywhere.

    def loss(self, scores, batch):
        logprobs = scores.values
        weights = (1 - logprobs.exp()) ** 2
        # Divide sums by a count from the whole batch, so that the split into micro-batches cannot matter.
        focal = -(weights * logprobs).sum() / batch.token_count
        cross_entropy = -logprobs.sum() / batch.token_count
        return focal, {"cross_entropy": cross_entropy}


rows = [{"prompt": f"What is {n} + {n}?", "completion": f"It is {2 * n}."} for n in range(50)]
options = treadle.SFT(
    model=sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct",
    out=sys.argv[2] if len(sys.argv) > 2 else "runs/focal",
    steps=10,
    data=treadle.DataOptions(train=rows, valid_share=0.2),
)
metrics = treadle.train(options, objective=Focal()).metrics
print(f"Held out: focal loss {metrics['eval/loss']:.3f}, cross-entropy {metrics['eval/cross_entropy']:.3f}")
