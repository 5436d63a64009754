"""The two ways to run a reward model over many chats: packed into forests, or in padded batches."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from treadle.data.sample import whole_text
from treadle.model.preparing.capability_probe import capabilities_of
from treadle.model.preparing.scorer import Scorer, batch_tokens
from treadle.model.shape import shape_of

ChatTokens = tuple[int, ...]


def can_pack(model: PreTrainedModel, device: torch.device) -> bool:
    """Return whether the model is a decoder that gives its stock results on a forest."""
    return _is_decoder(model) and capabilities_of(model, device).packing


class ForestScorer:
    """Scores chats as `treadle reward` does in training: nothing is padded, and a shared prompt is computed once."""

    def __init__(self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        self._scorer = Scorer(model, device, dtype)

    def score(self, chats: Sequence[ChatTokens], check_stop: Callable[[], None]) -> list[float]:
        """Return the head's output at the last token of each chat."""
        return self._scorer.score([whole_text(chat) for chat in chats], check_stop).tolist()


class PaddedScorer:
    """Scores chats by the stock forward pass. It serves encoders, and any decoder that cannot be packed."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._model = model
        self._device = device

    @torch.no_grad()
    def score(self, chats: Sequence[ChatTokens], check_stop: Callable[[], None]) -> list[float]:
        """Return the score of each chat. They should be sorted by length."""
        rotation_switch = shape_of(self._model.config).rotation_switch
        scores = []
        for batch in _batches(chats, batch_tokens(self._device), rotation_switch):
            check_stop()
            scores += self._forward(batch).tolist()
        return scores

    def _forward(self, chats: Sequence[ChatTokens]) -> Tensor:
        model = self._model
        rows = [torch.tensor(chat) for chat in chats]
        tokens = pad_sequence(rows, batch_first=True).to(self._device)  # [chats, longest]
        lengths = torch.tensor([len(chat) for chat in chats], device=self._device)
        positions = torch.arange(tokens.shape[1], device=self._device)
        mask = (positions < lengths[:, None]).long()
        if not _is_decoder(model):  # An encoder pools in its own way.
            return model(input_ids=tokens, attention_mask=mask).logits[:, 0]
        # The stock pooling takes the last token that is not the pad token, and the end-of-turn token often is that.
        hidden = model.base_model(input_ids=tokens, attention_mask=mask, use_cache=False).last_hidden_state
        chat_indices = torch.arange(len(chats), device=self._device)
        last_hidden = hidden[chat_indices, lengths - 1]  # [chats, hidden size]
        return model.score(last_hidden)[:, 0]


def _is_decoder(model: PreTrainedModel) -> bool:
    return hasattr(model, "score")


def _batches(chats: Sequence[ChatTokens], max_tokens: int, rotation_switch: int | None) -> Iterator[list[ChatTokens]]:
    """Split chats, which are sorted by length, into batches that have at most `max_tokens` when padded.

    A chat that is longer than that is a batch of its own. LongRoPE rotates a whole batch differently once its longest
    chat passes `rotation_switch` tokens, so no batch has chats on both sides of that length.
    """
    batch: list[ChatTokens] = []
    for chat in chats:
        padded_tokens = (len(batch) + 1) * len(chat)
        passes_switch = batch and rotation_switch and len(batch[-1]) <= rotation_switch < len(chat)
        if batch and (padded_tokens > max_tokens or passes_switch):
            yield batch
            batch = []
        batch.append(chat)
    if batch:
        yield batch
