"""A reward model as `--reward`."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from treadle.data.sample import Example
from treadle.errors import InputError
from treadle.loop.state import State
from treadle.model.preparing import scorer
from treadle.rollout.rewards.combined import Rewards
from treadle.rollout.rewards.model import FrozenRewardModel
from treadle.rollout.user_code import UserFiles

import tiny

EXAMPLES = [Example(0, (), "Hi"), Example(1, (), [{"role": "user", "content": "A longer prompt"}])]


def save(folder, kind="llama", template=tiny.CHATML, **overrides):
    settings = {**tiny.FAST["llama"], "vocab_size": tiny.VOCABULARY, "num_labels": 1, "initializer_range": 0.15}
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(kind, **settings | overrides)).eval()
    model.save_pretrained(folder)
    tiny.tokenizer(template).save_pretrained(folder)
    return model


def score(spec, replies):
    rewards = Rewards(spec, UserFiles(), timeout=20, device="cpu")
    turns = [[{"role": "assistant", "content": reply}] for reply in replies]
    return rewards.score(EXAMPLES, turns, [[] for _ in replies], State())


@pytest.mark.parametrize(
    ("kind", "template", "form"),
    [
        ("llama", tiny.CHATML, "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>"),
        ("llama", None, "{}{}<|im_end|>"),
        ("bert", None, "{}{}<|im_end|>"),
    ],
)
def test_the_score_is_the_heads_at_the_end_of_turn_token_even_though_that_is_the_pad_token(
    tmp_path, kind, template, form
):
    model = save(tmp_path / "run" / "model", kind, template, pad_token_id=258)
    model.config.pad_token_id = None  # so that the stock pooling takes the very last token
    chats = [tiny.tokenizer().encode(form.format(*pair)) for pair in [("Hi", "Yes"), ("A longer prompt", "")]]
    expected = [model(torch.tensor([chat])).logits.item() for chat in chats]
    random_state = torch.get_rng_state()
    assert score(str(tmp_path / "run"), ["Yes", ""]).by_function == {"run": pytest.approx(expected, abs=1e-5)}
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize("batch_tokens", [1024, 24], ids=["whole", "in chunks"])
def test_a_decoder_reads_a_groups_prompt_once_and_in_the_runs_precision(
    tmp_path, monkeypatch, dtype, tolerance, batch_tokens
):
    model = save(tmp_path)
    opening = "<|im_start|>user\nA longer prompt<|im_end|>\n<|im_start|>assistant\n"
    replies = ["Yes, indeed", "No", "Perhaps", "No"]
    chats = [tiny.tokenizer().encode(f"{opening}{reply}<|im_end|>") for reply in replies]
    expected = [model(torch.tensor([chat])).logits.item() for chat in chats]

    monkeypatch.setattr(scorer, "_CPU_BATCH_TOKENS", batch_tokens)
    reward = FrozenRewardModel(
        str(tmp_path),
        device=torch.device("cpu"),
        check_stop=lambda: None,
        offload=False,
        quantization=None,
        commits={},
        dtype=dtype,
    )
    assert reward.score([], []) == []
    embedded = []
    reward._model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: embedded.append(inputs[0].numel()))
    assert reward.score([EXAMPLES[1]] * 4, replies) == pytest.approx(expected, abs=tolerance)
    distinct_prefixes = {tuple(chat[: end + 1]) for chat in chats for end in range(len(chat))}
    assert sum(embedded) == len(distinct_prefixes)
    assert reward._model.model.layers[0].mlp.up_proj.weight.dtype == dtype


def test_a_chat_longer_than_the_reward_models_context_is_scored_without_its_start(tmp_path, caplog):
    model = save(tmp_path, max_position_embeddings=64, pad_token_id=None)
    rewards = score(tmp_path, ["No" * 40, "Yes"]).rewards
    tokens = tiny.tokenizer().encode("<|im_start|>" + "No" * 31 + "<|im_end|>")
    assert rewards[0] == pytest.approx(model(torch.tensor([tokens])).logits.item(), abs=1e-5)
    assert "at most 64 tokens" in caplog.text


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_what_is_not_a_whole_reward_model_is_refused_at_once(tmp_path, kind):
    tiny.save(tmp_path / "policy")
    save(tmp_path / "classifier", num_labels=2)
    save(tmp_path / "bare", kind)
    for path in (tmp_path / "bare").glob("tokenizer*"):
        path.unlink()
    for folder, message in [("policy", "not a reward model"), ("classifier", "one label"), ("bare", "tokenizer")]:
        with pytest.raises(InputError, match=message):
            Rewards(str(tmp_path / folder), UserFiles(), timeout=20, device="cpu")


def test_the_code_of_a_reward_models_repository_is_never_offered_or_run(tmp_path, monkeypatch):
    save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "unheard_of", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "n")
    with pytest.raises(InputError, match="code"):
        Rewards(str(tmp_path), UserFiles(), timeout=20, device="cpu")
    assert not asked
