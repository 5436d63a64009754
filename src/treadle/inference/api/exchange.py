"""What the three APIs have in common. Each reads a request, and writes an answer, a stream or an error."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from treadle.data.formats.messages import Message
from treadle.inference.api.chat import ApiError, ChatRequest, Choice

Json = dict[str, Any]


@dataclass(frozen=True)
class ServerSentEvent:
    """A server-sent event."""

    name: str | None
    data: Json | str

    def as_text(self) -> str:
        data = self.data if isinstance(self.data, str) else json.dumps(self.data)
        if self.name is None:
            return f"data: {data}\n\n"
        return f"event: {self.name}\ndata: {data}\n\n"


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Json | str

    @property
    def arguments_as_text(self) -> str:
        if isinstance(self.arguments, str):
            return self.arguments
        return json.dumps(self.arguments, ensure_ascii=False)


def tool_calls(choice: Choice) -> list[ToolCall]:
    """Return the choice's calls with new ids. An id has nine letters and digits, as the strictest templates demand."""
    functions = [call["function"] for call in choice.message.get("tool_calls", ())]
    return [ToolCall(secrets.token_hex(5)[:9], function["name"], function["arguments"]) for function in functions]


def has_text(choice: Choice) -> bool:
    """Return whether the answer gets a block of text. Only a reply that is nothing but tool calls gets none."""
    return bool(choice.message["content"]) or choice.ending != "calls"


class Exchange(ABC):
    """One request and its answer, in the format of one API."""

    def __init__(self, body: Json) -> None:
        self._body = body
        self._id = secrets.token_hex(12)
        self._created = int(time.time())
        self._model = str(body.get("model", ""))

    @abstractmethod
    def request(self) -> ChatRequest:
        """Read the request's body."""

    @abstractmethod
    def answer(self, choices: list[Choice]) -> Json:
        """Return the body of an answer that is not streamed."""

    def partial_events(self, index: int, message: Message) -> Iterator[ServerSentEvent]:
        """Yield the events for what a choice has gained, given its message so far. An API may send all at the end."""
        yield from ()

    @abstractmethod
    def final_events(self, choices: list[Choice]) -> Iterator[ServerSentEvent]:
        """Yield the rest of a stream, once all choices are complete."""

    @staticmethod
    def error(error: ApiError) -> Json:
        """Return the body of a refusal. This is OpenAI's form of it."""
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}
