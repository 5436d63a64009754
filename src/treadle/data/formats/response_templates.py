"""Response templates for the `parse_response` of `transformers`, for tokenizers that bring none of their own.

A response template describes how the fields of a message, such as its tool calls, appear in a generated text.
"""

from treadle.data.formats.parts import JsonObject


def _calls_field(*, opening: str, closing: str, content: str, content_args: JsonObject) -> JsonObject:
    """Return the field for tool calls that stand between two patterns, with arguments in the format `content`."""
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "repeats": True,
        "content": content,
        "content_args": content_args,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }


_XML_CALLS = _calls_field(
    opening=r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    closing=r"</function>\s*</tool_call>",
    content="xml-inline",
    content_args={"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
)
_KEY_VALUE_CALLS = _calls_field(
    opening=r"<tool_call>(?P<name>[\w.-]+)\s*(?=<)",
    closing=r"</tool_call>",
    content="xml-inline",
    content_args={"tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
)
_GEMMA_CALLS = _calls_field(
    opening=r"<\|tool_call>call:(?P<name>[\w.-]+)",
    closing=r"<tool_call\|>",
    content="json",
    content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
)
_HARMONY_CALLS = _calls_field(
    opening=r"to=functions\.(?P<name>[\w.-]+).*?<\|message\|>",
    closing=r"<\|call\|>",
    content="json",
    content_args={},
)

HARMONY_FIELDS: JsonObject = {
    "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", "content": "text"},
    "content": {"open": "<|channel|>final<|message|>", "close": "<|return|>", "content": "text"},
    "tool_calls": _HARMONY_CALLS,
}
KNOWN_FIELDS: list[JsonObject] = [
    {"tool_calls": _XML_CALLS, "content": {"content": "text"}},
    {"tool_calls": _KEY_VALUE_CALLS, "content": {"content": "text"}},
    {"tool_calls": _GEMMA_CALLS, "content": {"content": "text"}},
    HARMONY_FIELDS,
]
