"""Messages and tools, however they were written, in the form that chat templates read."""

from typing import Any

from treadle.data.json_rows import parse_json
from treadle.data.rows import MAX_MESSAGES, BadRow, check_nesting, plain_name

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Unrenderable(Exception):
    """A sound row holds something that would not reach the model. The message says what, after "rows ..."."""


def as_string(value: Any, what: str) -> str:
    """Text, or a number that stands for its digits."""
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise BadRow(f"{what} is {'missing' if value is None or value != value else repr(value)[:60] + ', not text'}")
    return str(value)


def structured(value: Any, what: str) -> Any:
    """A list or object, which a table can only hold as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        value = parse_json(value)
    except BadRow as error:
        raise BadRow(f"in {what}, {error}") from None
    check_nesting([value])
    return value


def without_nulls(value: Any) -> Any:
    """The value without the keys that Arrow added to its objects."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def read_messages(value: Any) -> list[Message]:
    """OpenAI or ShareGPT messages, with the roles system, user, assistant and tool, and text as content."""
    value = [value] if isinstance(value, dict) else value
    if not isinstance(value, list) or not value:
        raise BadRow("the conversation is empty" if not value else "the conversation is not a list of messages")
    if len(value) > MAX_MESSAGES:
        raise BadRow(f"the conversation has more than the limit of {MAX_MESSAGES:,} messages")
    return [_message(item, f"message {number}") for number, item in enumerate(value, 1)]


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tool schemas in OpenAI's form."""
    tools = None if isinstance(value, str) and not value.strip() else structured(value, "the tools")
    if not tools:
        return None
    tools = [structured(tool, "the tools") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("the tools are not a list of schemas")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _keys(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"{what} is {repr(value)[:60]}, not an object")
    return {plain_name(key): item for key, item in value.items() if item is not None}


def _message(item: Any, what: str) -> Message:
    given = _keys(item, what)
    name = given.get("role", given.get("from"))
    role = _ROLES.get(plain_name(name))
    if role is None:
        problem = "has no role" if name is None else f"has the role {repr(name)[:40]}"
        raise BadRow(f"{what} {problem}; it must be system, user, assistant or tool (or ShareGPT's names for them)")
    content = given.get("content", given.get("value", given.get("text")))
    calls = given.get("tool_calls") or given.get("function_call")
    if role == "call":
        role, calls, content = "assistant", content, ""
    reasoning = next((given[key] for key in _REASONING if given.get(key)), None)
    if given.keys() & {"images", "image", "audio"}:
        raise Unrenderable("hold images, audio or files, which a text model cannot read")

    message: Message = {"role": role, "content": "" if content is None and calls else _content(content, what)}
    if calls:
        calls = structured(calls, f"the tool call of {what}")
        message["tool_calls"] = [_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning:
        message["reasoning_content"] = as_string(reasoning, f"the reasoning of {what}")
    message |= {key: given[key] for key in ("name", "tool_call_id") if key in given}
    weight = given.get("weight", 1)
    if weight not in (0, 1, "0", "1"):
        raise BadRow(f"{what} has the weight {repr(weight)[:40]}; it must be 0 or 1")
    return message if int(weight) else {**message, "weight": 0}


def _content(content: Any, what: str) -> str:
    if not isinstance(content, list):
        return as_string(content, f"the content of {what}")
    texts = []
    for part in content:
        part = {"text": part} if isinstance(part, str) else _keys(part, f"a part of {what}")
        if plain_name(part.get("type", "text")) not in ("text", "input_text", "output_text"):
            raise Unrenderable("hold images, audio or other content parts that are not text")
        texts.append(as_string(part.get("text"), f"the text of a part of {what}"))
    return "".join(texts)


def _call(call: Any, what: str) -> dict[str, Any]:
    what = f"the tool call of {what}"
    call = _keys(structured(call, what), what)
    function = _keys(call.get("function", call), what)
    # OpenAI's arguments are JSON text, which a template would quote a second time.
    arguments = structured(function.get("arguments") or function.get("parameters") or {}, f"the arguments of {what}")
    function = {"name": as_string(function.get("name"), f"the name in {what}"), "arguments": arguments}
    return {**({"id": call["id"]} if "id" in call else {}), "type": "function", "function": function}
