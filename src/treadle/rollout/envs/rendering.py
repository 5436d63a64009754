"""Writes the tokens that the model does not sample: a prompt that lists tools, and the observations between replies."""

import json
import re
from functools import lru_cache
from typing import Any

from treadle import notices
from treadle.data.formats.chat import Renderer
from treadle.data.formats.endings import special_text
from treadle.data.formats.messages import Message, Unrenderable
from treadle.data.formats.replies import CALL_FORMAT, ReplyParser
from treadle.data.readers.rows import BadRow
from treadle.data.sample import Example
from treadle.errors import InputError
from treadle.report.jsonl import JsonObject

# A reply's parser also reads this many of the prompt's last tokens, since a template may open a reasoning tag there.
PARSER_CONTEXT_TOKENS = 32

_CACHED_PARSERS = 64


class TurnRenderer:
    """Writes prompts and observations as the chat template would, without tokenizing any sampled text again.

    Where a method takes `columns`, these are a row's, which may hold variables for the chat template.
    """

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._special_token_pattern = special_text(renderer.tokenizer)
        self._parser_for = lru_cache(_CACHED_PARSERS)(ReplyParser)

    def prompt(
        self, example: Example, tool_schemas: list[JsonObject], prompt_change: str | list[Message] | None
    ) -> list[int]:
        """Return the tokens of an example's prompt, with the tools listed in it.

        `prompt_change` comes from an environment. It is text to add to the prompt, or messages that replace it.
        """
        lists_tools = bool(tool_schemas) and isinstance(example.prompt, list) and self._renderer.templated
        if not prompt_change and not lists_tools:
            return example.samples[0].tokens.tolist()

        prompt = example.prompt
        added_text = ""
        if isinstance(prompt_change, list):
            prompt = prompt_change
        elif isinstance(prompt_change, str):
            added_text = self._escaped(prompt_change)
        if not isinstance(prompt, list):
            return self._renderer.for_row(example.columns).prompt_tokens(f"{prompt}{added_text}")
        if added_text:
            prompt = _with_user_text(prompt, added_text)
        return self._chat_tokens(example.columns, prompt, tool_schemas, subject=f"The prompt of row {example.id}")

    def conversation(
        self, columns: dict[str, Any], messages: list[Message], tool_schemas: list[JsonObject]
    ) -> list[int]:
        """Return the prompt tokens for a client's messages, which may include earlier tool calls and their results."""
        writes_tools = self._renderer.for_row(columns).template.writes_tools
        prepared = []
        for message in messages:
            if message["role"] == "tool":
                message = {**message, "content": self._escaped(message["content"])}
            if not writes_tools:
                message = self._as_plain_message(message)
            prepared.append(message)
        return self._chat_tokens(columns, prepared, tool_schemas, subject="The conversation")

    def observation(
        self,
        columns: dict[str, Any],
        messages: list[Message],
        *,
        last_token: int,
        has_reasoning: bool,
        is_chat: bool = True,
    ) -> list[int]:
        """Return the tokens of `messages`, from the end of the model's last reply to the start of its next.

        `last_token` and `has_reasoning` describe that last reply.
        """
        renderer = self._renderer.for_row(columns)
        messages = [{**message, "content": self._escaped(message["content"])} for message in messages]
        if not is_chat or not renderer.templated:
            return renderer.ids("".join(f"\n{message['content']}\n" for message in messages))

        text = _text_after_reply(renderer, messages)
        if text is None:  # The template has no role for tools.
            content = "\n".join(message["content"] for message in messages)
            messages = [{"role": "user", "content": content}]
            text = renderer.after_reply(messages)
        if text is None:
            raise InputError("The chat template cannot write a second turn. Pass another with --data.template.")
        if renderer.rewrites_reply(messages, has_reasoning):
            notices.warn(
                "rewritten_turns",
                "The chat template changes a reply once another turn follows, such as by dropping its reasoning. A "
                "rollout keeps its replies as they were sampled, so the later turns train in a context that differs "
                "from the one in use. To avoid that, pass a template that keeps them, with --data.template.",
            )
        tokens = renderer.ids(text)
        if tokens[:1] == [last_token]:  # The model has written the end of its turn itself.
            return tokens[1:]
        return tokens

    def parser(self, columns: dict[str, Any]) -> ReplyParser:
        """Return the parser that splits a reply into reasoning, content and tool calls, in the template's format."""
        return self._parser_for(self._renderer.for_row(columns))

    def _as_plain_message(self, message: Message) -> Message:
        """Return a message in a form that suits a template without tools: calls become text, and results a user's."""
        if message["role"] == "tool" and self._renderer.after_reply([message]) is None:
            return {"role": "user", "content": message["content"]}
        plain = dict(message)
        for call in plain.pop("tool_calls", ()):
            plain["content"] += f"<tool_call>{json.dumps(call['function'])}</tool_call>"
        return plain

    def _chat_tokens(
        self, columns: dict[str, Any], messages: list[Message], tool_schemas: list[JsonObject], *, subject: str
    ) -> list[int]:
        """Return a chat's prompt tokens. If the template does not list tools, the system message does."""
        renderer = self._renderer.for_row(columns)
        if tool_schemas and not renderer.template.writes_tools:
            listing = "\n".join(json.dumps(schema["function"]) for schema in tool_schemas)
            instructions = f"You can use these tools:\n{listing}\nTo call one, write {CALL_FORMAT}"
            messages = _with_system_text(messages, instructions)
            tool_schemas = []
        try:
            text = renderer.prompt(renderer.fit(messages), tool_schemas or None)
            if renderer.templated:
                return renderer.ids(text)
            return renderer.prompt_tokens(text)
        except (BadRow, Unrenderable) as error:
            raise InputError(f"{subject} cannot be written: {error}.") from None

    def _escaped(self, text: str) -> str:
        """Return the text with a space inside each special token, so that a tool's output cannot forge a turn."""
        valid_text = text.encode(errors="replace").decode()  # A tokenizer refuses lone surrogates.
        return self._special_token_pattern.sub(_with_space_after_first_character, valid_text)


def _with_space_after_first_character(match: re.Match[str]) -> str:
    token = match[0]
    return f"{token[:1]} {token[1:]}"


def _text_after_reply(renderer: Renderer, messages: list[Message]) -> str | None:
    """Return what the template writes for messages after a reply, or None if it refuses or silently drops them."""
    text = renderer.after_reply(messages)
    altered = [{**message, "content": f"{message['content']}!"} for message in messages]
    if text is None or text == renderer.after_reply(altered):
        return None
    return text


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    """Return the messages with text added to the system message at their start, which is made if there is none."""
    if messages[0]["role"] == "system":
        return [_with_paragraph(messages[0], text), *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _with_user_text(messages: list[Message], text: str) -> list[Message]:
    """Return the messages with text added to the user message at their end, which is made if there is none."""
    if messages[-1]["role"] == "user":
        return [*messages[:-1], _with_paragraph(messages[-1], text)]
    return [*messages, {"role": "user", "content": text}]


def _with_paragraph(message: Message, text: str) -> Message:
    return {**message, "content": f"{message['content']}\n\n{text}"}
