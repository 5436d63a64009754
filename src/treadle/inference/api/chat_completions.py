"""OpenAI's Chat Completions API."""

from collections.abc import Iterator

from treadle.data.formats.messages import Message
from treadle.inference.api.chat import ChatRequest, Choice, chat_request
from treadle.inference.api.exchange import Exchange, Json, ServerSentEvent, tool_calls

_TEXT_FIELDS = ("reasoning_content", "content")
_FINISH_REASONS = {"stop": "stop", "stop string": "stop", "length": "length", "calls": "tool_calls"}


class ChatCompletions(Exchange):
    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self._sent_text: dict[tuple[int, str], str] = {}  # by the choice's index and the message's field
        self._begun_choices: set[int] = set()

    def request(self) -> ChatRequest:
        body = self._body
        max_tokens = body.get("max_completion_tokens", body.get("max_tokens"))
        return chat_request(body, body.get("messages"), max_tokens, body.get("stop"))

    def answer(self, choices: list[Choice]) -> Json:
        listed = []
        for index, choice in enumerate(choices):
            reason = _FINISH_REASONS[choice.ending]
            listed.append({"index": index, "message": _message(choice), "logprobs": None, "finish_reason": reason})
        return self._head("chat.completion") | {"choices": listed, "usage": _usage(choices)}

    def partial_events(self, index: int, message: Message) -> Iterator[ServerSentEvent]:
        if delta := self._unsent_text(index, message):
            yield self._chunk(index, delta)

    def final_events(self, choices: list[Choice]) -> Iterator[ServerSentEvent]:
        for index, choice in enumerate(choices):
            delta = self._unsent_text(index, choice.message)
            if calls := _message(choice).get("tool_calls"):
                delta["tool_calls"] = [{"index": number, **call} for number, call in enumerate(calls)]
            yield self._chunk(index, delta)
            yield self._chunk(index, {}, finish_reason=_FINISH_REASONS[choice.ending])
        stream_options = self._body.get("stream_options") or {}
        if stream_options.get("include_usage"):
            yield ServerSentEvent(None, self._head("chat.completion.chunk") | {"choices": [], "usage": _usage(choices)})
        yield ServerSentEvent(None, "[DONE]")

    def _unsent_text(self, index: int, message: Message) -> Json:
        """Return what each of the message's texts has gained, and count that as sent."""
        delta = {}
        for name in _TEXT_FIELDS:
            text = message.get(name) or ""
            sent = self._sent_text.get((index, name), "")
            if len(text) > len(sent) and text.startswith(sent):
                delta[name] = text[len(sent) :]
                self._sent_text[index, name] = text
        return delta

    def _chunk(self, index: int, delta: Json, finish_reason: str | None = None) -> ServerSentEvent:
        if index not in self._begun_choices:
            self._begun_choices.add(index)
            delta["role"] = "assistant"
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return ServerSentEvent(None, self._head("chat.completion.chunk") | {"choices": [choice]})

    def _head(self, kind: str) -> Json:
        return {"id": f"chatcmpl-{self._id}", "object": kind, "created": self._created, "model": self._model}


def _message(choice: Choice) -> Message:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_as_text}}
        for call in tool_calls(choice)
    ]
    if not calls:
        return choice.message
    return choice.message | {"content": choice.message["content"] or None, "tool_calls": calls}


def _usage(choices: list[Choice]) -> Json:
    prompt_tokens = choices[0].prompt_tokens
    completion_tokens = sum(choice.tokens for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
