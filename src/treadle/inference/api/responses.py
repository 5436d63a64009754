"""OpenAI's Responses API, which its Agents SDK uses by default. Nothing is stored between requests."""

from collections.abc import Iterator

from treadle.inference.api.chat import ApiError, ChatRequest, Choice, chat_request
from treadle.inference.api.exchange import Exchange, Json, ServerSentEvent, has_text, tool_calls


class Responses(Exchange):
    def request(self) -> ChatRequest:
        body = self._body
        if body.get("previous_response_id") or body.get("conversation"):
            raise ApiError("This endpoint stores no responses. Send the whole conversation as `input`.")
        messages = []
        if body.get("instructions"):
            messages.append({"role": "system", "content": body["instructions"]})
        if isinstance(body.get("input"), list):
            messages += body["input"]
        else:
            messages.append({"role": "user", "content": body.get("input")})
        response_format = body["text"].get("format") if isinstance(body.get("text"), dict) else None
        settings = body | {"n": 1, "response_format": response_format}
        return chat_request(settings, messages, body.get("max_output_tokens"))

    def answer(self, choices: list[Choice]) -> Json:
        (choice,) = choices
        items = _output_items(choice)
        for number, item in enumerate(items):
            item |= {"id": f"item_{self._id}{number}", "status": "completed"}
        is_cut_off = choice.ending == "length"
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "tools": self._body.get("tools") or [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": items,
            "usage": _usage(choice),
        }

    def final_events(self, choices: list[Choice]) -> Iterator[ServerSentEvent]:
        response = self.answer(choices)
        events = [ServerSentEvent("response.created", {"response": response | {"status": "in_progress", "output": []}})]
        for index, item in enumerate(response["output"]):
            events += _item_events(index, item)
        events.append(ServerSentEvent(f"response.{response['status']}", {"response": response}))
        for number, event in enumerate(events):
            assert isinstance(event.data, dict)
            yield ServerSentEvent(event.name, {"type": event.name, "sequence_number": number, **event.data})


def _output_items(choice: Choice) -> list[Json]:
    items: list[Json] = []
    if reasoning := choice.message.get("reasoning_content"):
        items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]})
    if has_text(choice):
        part = {"type": "output_text", "text": choice.message["content"], "annotations": []}
        items.append({"type": "message", "role": "assistant", "content": [part]})
    for call in tool_calls(choice):
        arguments = call.arguments_as_text
        items.append({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments})
    return items


def _item_events(index: int, item: Json) -> list[ServerSentEvent]:
    done = ServerSentEvent("response.output_item.done", {"output_index": index, "item": item})
    if item["type"] != "message":
        return [ServerSentEvent("response.output_item.added", {"output_index": index, "item": item}), done]
    (part,) = item["content"]
    place = {"item_id": item["id"], "output_index": index, "content_index": 0}
    return [
        ServerSentEvent("response.output_item.added", {"output_index": index, "item": item | {"content": []}}),
        ServerSentEvent("response.content_part.added", place | {"part": part | {"text": ""}}),
        ServerSentEvent("response.output_text.delta", place | {"delta": part["text"], "logprobs": []}),
        done,
    ]


def _usage(choice: Choice) -> Json:
    return {
        "input_tokens": choice.prompt_tokens,
        "output_tokens": choice.tokens,
        "total_tokens": choice.prompt_tokens + choice.tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
