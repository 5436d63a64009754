"""Decides from the names of a row's columns which of them holds the prompt, the reply, the conversation and so on."""

from collections.abc import Collection
from dataclasses import dataclass

from treadle.data.options import DataOptions
from treadle.data.readers.rows import BadRow, plain_name

CONVERSATION = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "question", "instruction", "problem", "query", "input")
RESPONSE = ("completion", "response", "answer", "output", "solution", "target")
TEXT = ("text", "content", "document")
TOKENS = ("input_ids", "token_ids")
MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask", "attention_mask")
_PROMPT_IDS = ("prompt_ids", "prompt_input_ids")
_REPLY_IDS = ("completion_ids", "completion_input_ids")
_PAIRS = (  # each is the column of the chosen reply and the column of the rejected one
    ("chosen", "rejected"),
    ("chosen_ids", "rejected_ids"),
    ("chosen_input_ids", "rejected_input_ids"),
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("chosen_response", "rejected_response"),  # ms-swift, as are the rest
    ("response", "rejected_response"),
    ("messages", "rejected_messages"),
    ("messages", "rejected_response"),
)
_SYSTEM = ("system", "system_prompt")
KNOWN = frozenset(CONVERSATION + PROMPT + RESPONSE + TEXT + TOKENS + _PROMPT_IDS + _REPLY_IDS + _SYSTEM).union(*_PAIRS)


class UnknownShape(BadRow):
    """A row's columns fit no known shape, or fit several."""


@dataclass(frozen=True)
class RowShape:
    """A data set format, such as Alpaca, with the name of the column that plays each part that the format has."""

    name: str
    whole: str | None = None  # a whole text, a whole conversation or all the token ids
    prompt: str | None = None
    context: str | None = None  # Alpaca's input, which follows its instruction
    response: str | None = None
    rejected: str | None = None
    system: str | None = None
    history: str | None = None
    tools: str | None = None
    masks: tuple[str, ...] = ()

    def columns(self) -> list[str]:
        """Return the names of the columns that are read."""
        texts = (self.whole, self.prompt, self.context, self.response, self.rejected)
        extras = (self.system, self.history, self.tools)
        return [name for name in texts + extras + self.masks if name]


def known_names(options: DataOptions) -> frozenset[str]:
    """Return the column names by which a table's header is recognised."""
    names = set()
    for name in (options.prompt_field, options.response_field, options.text_field):
        if name:
            outer_column = name.partition(".")[0]
            names.add(plain_name(name))
            names.add(plain_name(outer_column))
    return KNOWN | names


class Columns:
    """The plain names of a row's columns, and those among them that the user named with a flag."""

    def __init__(self, names: Collection[str], options: DataOptions) -> None:
        self._names = names
        self._text_field = self._named_by_flag(options.text_field, flag="text_field")
        self._prompt_field = self._named_by_flag(options.prompt_field, flag="prompt_field")
        self._response_field = self._named_by_flag(options.response_field, flag="response_field")

    def shape(self, kind: str) -> RowShape:
        """Return the shape of these columns in a corpus of this `kind`: "text", "chat", "pair" or "prompt"."""
        has_flags = self._text_field or self._prompt_field or self._response_field
        if kind != "pair" and not has_flags and self._present(TOKENS):
            return self._token_shape(kind)
        if kind == "text":
            return self._text_shape()

        pair = self._find_pair()
        if pair and (kind == "pair" or self._is_only_a_pair(chosen=pair[0])):
            return self._pair_shape(chosen=pair[0], rejected=pair[1])
        if kind == "pair":
            raise UnknownShape(f"{self._listing()}, and a pair needs chosen and rejected", "Rename the columns.")
        if self._text_field:
            return self._dialogue_shape("whole rows", whole=self._text_field)

        conversation = None
        if not self._prompt_field:
            conversation = self._only_one(CONVERSATION, part="conversation", flag="text_field")
        if conversation and self._response_field:
            return self._prompt_shape(kind, conversation)
        if kind == "prompt" and not self._prompt_field and "prompt" in self._names:
            return self._prompt_shape(kind, "prompt")
        if conversation:
            return self._conversation_shape(kind, conversation)
        prompt = self._find_prompt()
        if prompt:
            return self._prompt_shape(kind, prompt)
        return self._shape_without_prompt(kind)

    def _token_shape(self, kind: str) -> RowShape:
        ids = self._present(TOKENS)[0]
        if kind == "chat":
            return RowShape("token ids", whole=ids, masks=tuple(self._present(MASKS)))
        return RowShape("token ids", whole=ids, masks=tuple(self._present(["attention_mask"])))

    def _text_shape(self) -> RowShape:
        text = self._text_field or self._only_one(TEXT, part="text", flag="text_field")
        if not text:
            raise self._refusal("no column holds plain text", "--data.text_field, or fine-tune with `treadle sft`")
        return RowShape("text", whole=text)

    def _find_pair(self) -> tuple[str, str] | None:
        for chosen, rejected in _PAIRS:
            if chosen in self._names and rejected in self._names:
                return chosen, rejected
        return None

    def _is_only_a_pair(self, chosen: str) -> bool:
        """Return whether a preference pair has no other reading, by a flag or by the name of its chosen column."""
        if self._text_field or self._response_field:
            return False
        return chosen not in CONVERSATION + RESPONSE

    def _pair_shape(self, *, chosen: str, rejected: str) -> RowShape:
        prompt = None
        if chosen not in CONVERSATION:
            prompt = self._find_prompt() or self._only_one(CONVERSATION, part="prompt", flag="prompt_field")
        if prompt:
            return self._dialogue_shape("preference pairs", prompt=prompt, response=chosen, rejected=rejected)
        return self._dialogue_shape("preference pairs with an implied prompt", response=chosen, rejected=rejected)

    def _conversation_shape(self, kind: str, conversation: str) -> RowShape:
        # Some data sets keep the last reply in a column of its own. It is used where the conversation lacks one.
        response = None
        if kind == "chat" and not self._present(PROMPT):
            response = self._first_unused(RESPONSE, used=())
        return self._dialogue_shape("conversations", whole=conversation, response=response)

    def _prompt_shape(self, kind: str, prompt: str) -> RowShape:
        """Return the shape of a row that has a prompt column, with its reply if this kind of corpus needs one."""
        if kind == "prompt":
            return self._dialogue_shape("prompts", prompt=prompt)
        response = self._find_response(prompt)
        if prompt == "instruction":
            return self._dialogue_shape("Alpaca", prompt=prompt, response=response)
        return self._dialogue_shape("prompt and reply", prompt=prompt, response=response)

    def _shape_without_prompt(self, kind: str) -> RowShape:
        """Return the shape of plain text for a row that has no prompt and no conversation, or refuse the row."""
        if not self._response_field:
            if "role" in self._names and self._present(TEXT):
                remedy = 'Put each conversation in one row, as {"messages": [...]}, or pass --data.text_field.'
                raise UnknownShape(f"{self._listing()}, so the row is one message and not a conversation", remedy)
            text = self._only_one(TEXT, part="text", flag="text_field")
            if text:
                return RowShape("text", whole=text)
        flags = "--data.prompt_field"
        if kind == "chat":
            flags += " and --data.response_field"
        raise self._refusal("none is recognised as a prompt", f"{flags}, or --data.text_field")

    def _find_prompt(self) -> str | None:
        if self._prompt_field:
            return self._prompt_field
        candidates = list(PROMPT + _PROMPT_IDS)
        if "instruction" in self._names:
            candidates.remove("input")  # in Alpaca, it is the instruction's context
        return self._only_one(candidates, part="prompt", flag="prompt_field")

    def _find_response(self, prompt: str) -> str:
        if self._response_field:
            return self._response_field
        if prompt == "prompt" and "completion" in self._names:
            return "completion"
        response = self._only_one(RESPONSE + _REPLY_IDS, part="reply", flag="response_field")
        if not response:
            raise self._refusal("none is recognised as the reply", "--data.response_field")
        return response

    def _dialogue_shape(
        self,
        name: str,
        *,
        whole: str | None = None,
        prompt: str | None = None,
        response: str | None = None,
        rejected: str | None = None,
    ) -> RowShape:
        """Return a shape with these columns, and with the row's context, history, system and tools columns."""
        used = (whole, prompt, response, rejected)
        context = None
        if prompt == "instruction":
            context = self._first_unused(["input", "context"], used)
        history = None
        if prompt:
            history = self._first_unused(["history"], used)
        return RowShape(
            name,
            whole=whole,
            prompt=prompt,
            context=context,
            response=response,
            rejected=rejected,
            system=self._first_unused(_SYSTEM, used),
            history=history,
            tools=self._first_unused(["tools", "functions"], used),
        )

    def _present(self, candidates: Collection[str]) -> list[str]:
        return [name for name in candidates if name in self._names]

    def _first_unused(self, candidates: Collection[str], used: Collection[str | None]) -> str | None:
        for name in self._present(candidates):
            if name not in used:
                return name
        return None

    def _only_one(self, candidates: Collection[str], *, part: str, flag: str) -> str | None:
        """Return the candidate that the row has, if any. Refuse a row in which several could play this `part`."""
        used = (self._prompt_field, self._response_field)
        found = [name for name in self._present(candidates) if name not in used]
        if not found:
            return None
        if len(found) > 1:
            raise self._refusal(f"the {part} could be {' or '.join(found)}", f"--data.{flag}")
        return found[0]

    def _named_by_flag(self, name: str | None, *, flag: str) -> str | None:
        """Return the plain name of the column that a flag names, and refuse a row that lacks it."""
        if not name:
            return None
        if plain_name(name) not in self._names:
            raise self._refusal(f"none is called {name!r}", f"--data.{flag}")
        return plain_name(name)

    def _listing(self) -> str:
        if not self._names:
            return "the columns are all empty"
        shown = [repr(name[:40]) for name in list(self._names)[:30]]
        return f"the columns are {', '.join(shown)}"

    def _refusal(self, problem: str, flags: str) -> UnknownShape:
        return UnknownShape(f"{self._listing()}, and {problem}", f"Name the column with {flags}.")
