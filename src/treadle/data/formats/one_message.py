"""Reads one message of any known format, with its reasoning, its tool calls and the tool results inside it.

A parameter named `what` describes the value in an error message, as in "message 2".
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from treadle.data.formats.cells import as_string, structured
from treadle.data.formats.parts import (
    MEDIA,
    JsonObject,
    Unrenderable,
    first_value,
    is_list_of_parts,
    read_object,
    read_parts,
    text_of,
    unreadable,
)
from treadle.data.formats.weights import is_in_loss, note_weighted_parts
from treadle.data.readers.rows import BadRow, plain_name

Message = dict[str, Any]

# The role "call" stands for a tool call, or reasoning, that a format stores apart from the assistant's message.
ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")

# These are the types of a content part, or of an item that stands in place of a message.
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_RESULT_TYPES = ("tool_result", "function_call_output")
_THOUGHT_TYPES = ("thinking", "reasoning", "think")
_ITEM_TYPES = _CALL_TYPES + _RESULT_TYPES + _THOUGHT_TYPES

_CALL_TEXT = re.compile(
    r"\s*(?:<think>(?P<thought>.*?)</think>)?\s*(?:<tool_call>)?(?P<call>.*?)(?:</tool_call>\s*)?", re.DOTALL
)


@dataclass(slots=True)
class _Body:
    """What a message holds, sorted by kind. The content and the calls are still as the data gave them."""

    content: object
    calls: list[object]
    thoughts: list[str]
    results: list[Message] = field(default_factory=list)


def read_message(given: JsonObject, what: str, notes: list[str]) -> tuple[list[Message], bool]:
    """Return the tool results that Anthropic's format keeps inside a message, followed by the message itself.

    The second value says whether the message continues the assistant's turn before it, as a call stored apart does.
    """
    role_name = first_value(given, "role", "from")
    is_item = role_name is None and given.get("type") in _ITEM_TYPES  # as in OpenAI's Responses API
    if not is_item:
        role = _read_role(role_name, what)
    elif given["type"] in _RESULT_TYPES:
        role = "user"
    else:
        role = "call"
    for key in MEDIA:
        if given.get(key):
            raise Unrenderable(unreadable(key))

    body = _read_body(given, role=role, is_item=is_item, what=what)
    if isinstance(body.content, list):
        body = _sort_parts(body, read_parts(body.content, what), what, notes)
        if body.results and not body.content:
            return body.results, False

    continues_turn = role == "call"
    if continues_turn:
        role = "assistant"
    message = _build_message(role, body, what)
    if not is_item:
        for key in ("name", "tool_call_id"):
            if key in given:
                message[key] = given[key]
    if not is_in_loss(given, role=role, what=what, notes=notes):
        message["weight"] = 0
    return [*body.results, message], continues_turn


def _read_role(name: object, what: str) -> str:
    role = ROLES.get(plain_name(name))
    if role is not None:
        return role
    rule = "it must be system, user, assistant or tool (or ShareGPT's names for them)"
    if name is None:
        raise BadRow(f"{what} has no role; {rule}")
    raise BadRow(f"{what} has the role {repr(name)[:40]}; {rule}")


def _read_body(given: JsonObject, *, role: str, is_item: bool, what: str) -> _Body:
    """Return the content, calls and reasoning under a message's own keys."""
    content = first_value(given, "content", "value", "text", "refusal")
    calls = structured(given.get("tool_calls") or given.get("function_call") or [], f"the tool call of {what}")
    thoughts = [text_of(given[key], f"the reasoning of {what}") for key in _REASONING_KEYS if given.get(key)]
    thoughts = thoughts[:1]  # the keys are different names for the same reasoning

    if is_item:
        content = [given]  # an item has the form of a content part
    elif role == "call":
        if isinstance(content, str) and (written := _CALL_TEXT.fullmatch(content)):
            content = written["call"]
            if written["thought"]:
                thoughts = [written["thought"].strip("\n")]
        calls = structured(content or calls, f"the tool call of {what}")
        content = ""
    elif role == "tool":
        content = _data_as_text(content)

    if not isinstance(calls, list):
        calls = [calls]
    return _Body(content=content, calls=calls, thoughts=thoughts)


def _sort_parts(body: _Body, parts: list[JsonObject], what: str, notes: list[str]) -> _Body:
    """Return the body with the calls, reasoning and tool results among its content `parts` taken out of its content."""
    note_weighted_parts(parts, notes)
    if any(part["type"] == "redacted_thinking" for part in parts):
        notes.append("have redacted reasoning, which is left out")
    calls = [part for part in parts if part["type"] in _CALL_TYPES]
    thoughts = [_read_thought(part, what) for part in parts if part["type"] in _THOUGHT_TYPES]
    results = [_read_result(part, what, notes) for part in parts if part["type"] in _RESULT_TYPES]
    rest = [part for part in parts if part["type"] not in _ITEM_TYPES and part["type"] != "redacted_thinking"]
    return _Body(content=rest, calls=[*body.calls, *calls], thoughts=body.thoughts + thoughts, results=results)


def _build_message(role: str, body: _Body, what: str) -> Message:
    if body.content is None and (body.calls or body.thoughts):
        text = ""
    else:
        text = text_of(body.content, f"the content of {what}")
    message: Message = {"role": role, "content": text}
    if body.calls:
        message["tool_calls"] = [_read_call(call, f"the tool call of {what}") for call in body.calls]
    if any(body.thoughts):
        message["reasoning_content"] = "\n\n".join(body.thoughts)
    return message


def _data_as_text(content: object) -> object:
    """Return a tool's result as JSON text if it is an object, a list or a boolean, and not content parts."""
    if isinstance(content, dict | list | bool) and not is_list_of_parts(content):
        return json.dumps(content, ensure_ascii=False, default=str)
    return content


def _read_thought(part: JsonObject, what: str) -> str:
    text = first_value(part, "thinking", "reasoning", "think", "text", "value", "content")
    return text_of(text or part.get("summary") or "", f"the reasoning of {what}")


def _read_result(part: JsonObject, what: str, notes: list[str]) -> Message:
    """Return the tool message that a part such as Anthropic's `tool_result` stands for."""
    if part.get("is_error"):
        notes.append("mark a tool's result as an error, of which the model sees only the text")
    content = first_value(part, "content", "output")
    if content is None or (isinstance(content, list) and not content):
        text = ""
    else:
        text = text_of(_data_as_text(content), f"a tool result in {what}")
    message = {"role": "tool", "content": text}
    call_id = first_value(part, "tool_use_id", "call_id")
    if call_id:
        message["tool_call_id"] = call_id
    return message


def _read_call(given: object, what: str) -> JsonObject:
    """Return a tool call in the form of OpenAI's chat completions, but with its arguments parsed."""
    call = read_object(structured(given, what), what)
    function = read_object(structured(call.get("function", call), what), what)
    arguments = _read_arguments(function, what)
    name = as_string(function.get("name"), f"the name in {what}")

    result = {}
    call_id = first_value(call, "call_id", "id")
    if call_id is not None:
        result["id"] = call_id
    result["type"] = "function"
    result["function"] = {"name": name, "arguments": arguments}
    return result


def _read_arguments(function: JsonObject, what: str) -> object:
    unknown_keys = function.keys() - {"name", "id", "call_id", "type", "index"}
    if unknown_keys and function.keys().isdisjoint(_ARGUMENT_KEYS):
        raise BadRow(f"{what} has {min(unknown_keys)[:40]!r}, and nothing named 'arguments'")
    arguments: object = {}
    for key in _ARGUMENT_KEYS:
        if function.get(key, "") not in ("", {}):
            arguments = function[key]
            break
    # OpenAI's arguments are JSON text, which a template would quote again, and some exports encode that text twice.
    while isinstance(arguments, str):
        arguments = structured(arguments, f"the arguments of {what}")
    return arguments
