"""Anthropic's Messages API."""

import json
from collections.abc import Iterator

from treadle.inference.api.chat import ApiError, ChatRequest, Choice, chat_request
from treadle.inference.api.exchange import Exchange, Json, ServerSentEvent, has_text, tool_calls

_STOP_REASONS = {"stop": "end_turn", "stop string": "stop_sequence", "length": "max_tokens", "calls": "tool_use"}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}


class AnthropicMessages(Exchange):
    def request(self) -> ChatRequest:
        body = self._body
        messages = body.get("messages")
        if body.get("system") and isinstance(messages, list):
            messages = [{"role": "system", "content": body["system"]}, *messages]
        return chat_request(body | {"n": 1}, messages, body.get("max_tokens"), body.get("stop_sequences"))

    def answer(self, choices: list[Choice]) -> Json:
        (choice,) = choices
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": _content_blocks(choice),
            "stop_reason": _STOP_REASONS[choice.ending],
            "stop_sequence": choice.stop_string,
            "usage": {"input_tokens": choice.prompt_tokens, "output_tokens": choice.tokens},
        }

    def final_events(self, choices: list[Choice]) -> Iterator[ServerSentEvent]:
        message = self.answer(choices)
        yield _event("message_start", message=message | {"stop_reason": None, "stop_sequence": None, "content": []})
        for index, block in enumerate(message["content"]):
            empty_block, delta = _as_start_and_delta(block)
            yield _event("content_block_start", index=index, content_block=empty_block)
            yield _event("content_block_delta", index=index, delta=delta)
            yield _event("content_block_stop", index=index)
        ending = {"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]}
        yield _event("message_delta", delta=ending, usage=message["usage"])
        yield _event("message_stop")

    @staticmethod
    def error(error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _content_blocks(choice: Choice) -> list[Json]:
    blocks: list[Json] = []
    if reasoning := choice.message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": reasoning, "signature": ""})
    if has_text(choice):
        blocks.append({"type": "text", "text": choice.message["content"]})
    for call in tool_calls(choice):
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
    return blocks


def _as_start_and_delta(block: Json) -> tuple[Json, Json]:
    """Return the block without its content, and the delta that adds all of that content."""
    kind = block["type"]
    if kind == "tool_use":
        return block | {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    return block | {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}


def _event(name: str, **fields: object) -> ServerSentEvent:
    return ServerSentEvent(name, {"type": name, **fields})
