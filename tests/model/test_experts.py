import pytest
import torch

import treadle
from treadle import SFT, Pretrain

import reference
import runs
import tiny

ROWS = [
    {"prompt": "A start that all of them share. " + row["prompt"], "completion": row["completion"]}
    for row in runs.chats(4)
]


class Samples:
    """The usual loss, which also keeps the batch."""

    unit = "token"

    def loss(self, scores, batch):
        self.samples = batch.samples
        return -scores.values.sum() / batch.token_count, {}


def routing(model, samples):
    """Router probabilities, [layers, tokens, experts], with each sample on its own."""
    computed = (one.tokens[None, : one.scored.nonzero()[0][-1]] for one in samples)
    outputs = (model(torch.as_tensor(tokens), output_router_logits=True) for tokens in computed)
    return torch.cat([torch.stack(output.router_logits).softmax(-1) for output in outputs], dim=1)


@pytest.mark.parametrize("budget", [1000, 17])
def test_the_balancing_loss_is_its_formula_with_the_last_batchs_frequencies(tmp_path, budget):
    folder, spy, objective = tiny.save(tmp_path / "moe", "mixtral"), runs.Gradients(), Samples()
    options = runs.options(SFT, folder, tmp_path / "run", ROWS, steps=2, batch_size=4, micro_batch_tokens=budget)
    options.aux_loss_weight = 3.0
    result = treadle.train(options, objective=objective, callbacks=[spy])
    (first, _), (second, ours) = (step["policy"] for step in spy.steps)
    chosen = routing(first, objective.samples).topk(2).indices
    frequencies = torch.nn.functional.one_hot(chosen, 4).sum(2).float().mean(1)
    aux = 3.0 * 4 * (frequencies * routing(second, objective.samples).mean(1)).sum(-1).mean()
    loss = -torch.cat([reference.logprobs(second, one) for one in objective.samples]).mean()
    assert (result.metrics["loss"], result.metrics["aux_loss"]) == pytest.approx((loss.item(), aux.item()), rel=1e-5)
    assert reference.relative_error(ours, reference.gradient(second, loss + aux)) < 1e-4


def test_it_is_on_in_pretraining_alone_and_its_frequencies_are_saved(tmp_path, llama):
    folder = tiny.save(tmp_path / "moe", "mixtral", router_aux_loss_coef=0.5)
    assert "aux_loss" not in treadle.train(runs.options(SFT, folder, tmp_path / "sft", steps=1)).metrics
    texts = [{"text": row["completion"]} for row in runs.chats(30)]
    for out, stop in (("alone", None), ("resumed", 2), ("resumed", None)):
        options = runs.options(
            Pretrain, folder, tmp_path / out, texts, steps=4, stop_after=stop, data={"max_length": 16}
        )
        assert treadle.train(options).metrics["aux_loss"] > 0.5
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "alone")
    with pytest.raises(treadle.InputError, match="needs a mixture of experts"):
        treadle.train(runs.options(SFT, llama, tmp_path / "dense", aux_loss_weight=0.1))
