"""Finds the token that ends a document. A chat model's EOS is often the end of a turn, and then it is another token."""

from treadle.data.formats.chat import Renderer
from treadle.errors import require

# These are the tokens that model families were pretrained with. A vocabulary may have several, and the first counts.
_END_OF_TEXT_TOKENS = (
    "<|endoftext|>",  # SmolLM2, Qwen, Phi, GLM, OLMo, gpt-oss
    "<|end_of_text|>",  # Llama 3 and 4, SmolLM3, Granite
    "<eos>",  # Gemma, for which </s> is a tag of HTML
    "</s>",  # Mistral, Llama 2
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek
)


def find_document_end(renderer: Renderer, named: str | None) -> int | None:
    """Return the id of the token that ends each document, or None if the tokenizer has none.

    That is the token which --data.document_end has `named`. By default it is the tokenizer's EOS, unless that ends the
    chat template's replies and the tokenizer also has a well-known end-of-text token.
    """
    tokenizer = renderer.tokenizer
    if named is not None:
        vocabulary = tokenizer.get_vocab()
        require(
            named in vocabulary,
            f"--data.document_end: {named!r} is not a token of this tokenizer. Give the text of one token, such as "
            f"{tokenizer.eos_token or _END_OF_TEXT_TOKENS[0]!r}.",
        )
        return vocabulary[named]
    if tokenizer.eos_token in _END_OF_TEXT_TOKENS or not _eos_ends_replies(renderer):
        return tokenizer.eos_token_id
    added_tokens = tokenizer.get_added_vocab()
    for token in _END_OF_TEXT_TOKENS:
        if token in added_tokens:
            return added_tokens[token]
    return tokenizer.eos_token_id


def _eos_ends_replies(renderer: Renderer) -> bool:
    return renderer.templated and renderer.endings.token == renderer.tokenizer.eos_token
