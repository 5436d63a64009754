"""Decides from the names of a row's columns which of them holds the prompt, the reply, the conversation and so on."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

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
    ("chosen_messages", "rejected_messages"),  # LLaMA-Factory
    ("preferred_output", "non_preferred_output"),  # OpenAI
    ("chosen_response", "rejected_response"),  # ms-swift, as are the rest
    ("response", "rejected_response"),
    ("messages", "rejected_messages"),
    ("messages", "rejected_response"),
)
PAIR_COLUMNS = frozenset().union(*_PAIRS)
_EARLIER_SYSTEM = ("system", "system_prompt")
_SYSTEM = (*_EARLIER_SYSTEM, "system_message", "system_instruction")
# These names are often those of metadata, so they count only in a row that has no other prompt, or no other reply.
_RARE_PROMPT = ("questions", "prompts", "instructions", "user", "human", "user_message")
_RARE_RESPONSE = ("responses", "outputs", "assistant", "bot", "gpt", "assistant_message")
_PASSAGES = ("context", "contexts", "passage", "passages", "document", "article", "paragraph", "input")
_OPTION_LISTS = ("options", "choices")
_ONE_OPTION = re.compile(r"(?:option|choice|op)_?[a-j]|(?:option|choice)_?\d")  # such as `option_a` or `choice1`
_LETTERS = ("a", "b", "c", "d", "e")
_FEWEST_LETTERS = 4  # fewer columns that are named by letters are more often the numbers of a sum than options
_REASONING = ("reasoning", "reasoning_content", "thinking", "cot", "complex_cot", "chain_of_thought")
ANSWER_LISTS = ("answers", "answers.text")  # as in SQuAD, which lists every answer that counts as right
# The files of `treadle generate` and a run's rollouts have these columns. Their `text` is the reply that was sampled.
_SAMPLED = ("prompt_id", "prompt", "text")
SAMPLING_RECORDS = ("text", "turns", "calls", "extras", "routing", "grammars", "truncated")
KNOWN = frozenset(CONVERSATION + PROMPT + RESPONSE + TEXT + TOKENS + _PROMPT_IDS + _REPLY_IDS + _SYSTEM) | PAIR_COLUMNS
_MAX_LISTED = 40  # columns in one message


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
    passages: tuple[str, ...] = ()  # these come before the prompt
    options: tuple[str, ...] = ()  # the choices of a multiple-choice question, which follow it
    reasoning: str | None = None
    other_prompts: tuple[str, ...] = ()  # these could be the prompt too, and are not read
    is_sampled: bool = False  # whether the row is one that treadle wrote for a sampled reply

    @property
    def is_plain_text(self) -> bool:
        """Return whether the row was recognised as one text, with no prompt and no reply."""
        return self.name == "text"

    @property
    def has_sampled_reply(self) -> bool:
        """Return whether the reply that is read is the sampled one, and not the data's own answer beside it."""
        return self.is_sampled and self.response in ("text", "turns")

    @property
    def is_token_ids(self) -> bool:
        main_column = self.whole or self.response or ""
        return main_column.endswith("_ids")

    def columns(self) -> list[str]:
        """Return the names of the columns that are read."""
        texts = (self.whole, self.prompt, self.context, self.response, self.rejected)
        extras = (self.system, self.history, self.tools, self.reasoning, *self.passages, *self.options)
        return [name for name in dict.fromkeys(texts + extras + self.masks) if name]


def known_names(options: DataOptions) -> frozenset[str]:
    """Return the column names by which a table's header is recognised."""
    names = set()
    for name in options.named_columns:
        outer_column = name.partition(".")[0]
        names.add(plain_name(name))
        names.add(plain_name(outer_column))
    return KNOWN | names


def listed(names: list[str]) -> str:
    """Return the names with commas between them. Of very many, the last are only counted."""
    text = ", ".join(names[:_MAX_LISTED])
    if len(names) > _MAX_LISTED:
        text += f" and {len(names) - _MAX_LISTED:,} more"
    return text


class Columns:
    """The plain names of a row's columns, and those among them that the user named with a flag."""

    def __init__(self, names: Collection[str], options: DataOptions, *, earlier_rules: bool) -> None:
        """Under `earlier_rules`, no column is added to the prompt or to the reply unless a flag names it."""
        self._names = names
        self._earlier_rules = earlier_rules
        self._problems: dict[str, str] = {}  # what is unclear so far, with the flag that settles each point
        self._text_field = self._named_by_flag(options.text_field, flag="text_field")
        self._prompt_field = self._named_by_flag(options.prompt_field, flag="prompt_field")
        self._response_field = self._named_by_flag(options.response_field, flag="response_field")
        self._chosen_field = self._named_by_flag(options.chosen_field, flag="chosen_field")
        self._rejected_field = self._named_by_flag(options.rejected_field, flag="rejected_field")
        self._context_fields = options.context_names
        self._named_by_flag(options.label_field, flag="label_field")
        self._named_by_flag(options.image_field, flag="image_field")
        self._named_by_flag(options.weight_field, flag="weight_field")
        for name in self._context_fields:
            self._named_by_flag(name, flag="context_field")
        self._named = [plain_name(name) for name in options.named_columns]

    def shape(self, kind: str) -> RowShape:
        """Return the shape of these columns in a corpus of this `kind`: "text", "chat", "pair" or "prompt"."""
        if self._problems:  # a flag names a column that the row lacks
            raise self._refusal()
        shape = self._find_shape(kind)
        if self._problems:
            raise self._refusal()
        return shape

    def _find_shape(self, kind: str) -> RowShape:
        has_flags = self._text_field or self._prompt_field or self._response_field or self._chosen_field
        if kind != "pair" and not has_flags and self._present(TOKENS):
            return self._token_shape(kind)
        if kind == "text":
            return self._text_shape()

        pair = self._find_pair()
        if pair and (kind == "pair" or self._is_only_a_pair(chosen=pair[0])):
            return self._pair_shape(kind, chosen=pair[0], rejected=pair[1])
        if kind == "pair":
            raise self._refusal("a pair needs chosen and rejected", "--data.chosen_field and --data.rejected_field")
        if self._chosen_field:
            raise self._refusal("none is recognised as the rejected reply", "--data.rejected_field")
        if self._text_field:
            return self._dialogue_shape("whole rows", kind, whole=self._text_field)
        if kind == "chat" and self._is_sampled():
            reply = self._response_field or self._find_sampled_reply()
            shape = self._dialogue_shape("sampled replies", kind, prompt="prompt", response=reply)
            return replace(shape, is_sampled=True)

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
            problem = "no column holds plain text (`treadle sft` trains on chats and documents together)"
            raise self._refusal(problem, "--data.text_field")
        return RowShape("text", whole=text)

    def _is_sampled(self) -> bool:
        if self._earlier_rules or self._prompt_field not in (None, "prompt"):
            return False
        return all(name in self._names for name in _SAMPLED)

    def _find_sampled_reply(self) -> str | None:
        if "sample_index" in self._names and "turns" in self._names:  # so `treadle generate` gives a call of a tool
            return "turns"
        return self._only_one(["text", *RESPONSE], part="reply", flag="response_field")

    def _find_pair(self) -> tuple[str, str] | None:
        for usual_chosen, usual_rejected in _PAIRS:
            chosen = self._chosen_field or usual_chosen
            rejected = self._rejected_field or usual_rejected
            if chosen != rejected and chosen in self._names and rejected in self._names:
                return chosen, rejected
        return None

    def _is_only_a_pair(self, chosen: str) -> bool:
        """Return whether a preference pair has no other reading, by a flag or by the name of its chosen column."""
        if self._text_field or self._response_field:
            return False
        return chosen == self._chosen_field or chosen not in CONVERSATION + RESPONSE

    def _pair_shape(self, kind: str, *, chosen: str, rejected: str) -> RowShape:
        prompt = None
        if chosen not in CONVERSATION:
            prompt = self._find_prompt() or self._only_one(CONVERSATION, part="prompt", flag="prompt_field")
        if prompt:
            return self._dialogue_shape("preference pairs", kind, prompt=prompt, response=chosen, rejected=rejected)
        return self._dialogue_shape("preference pairs with an implied prompt", kind, response=chosen, rejected=rejected)

    def _conversation_shape(self, kind: str, conversation: str) -> RowShape:
        # Some data sets keep the last reply in a column of its own. It is used where the conversation lacks one.
        response = None
        if kind == "chat" and not self._present(PROMPT):
            response = self._first_unused(RESPONSE, used=())
        return self._dialogue_shape("conversations", kind, whole=conversation, response=response)

    def _prompt_shape(self, kind: str, prompt: str) -> RowShape:
        """Return the shape of a row that has a prompt column, with its reply if this kind of corpus needs one."""
        if kind == "prompt":
            return self._dialogue_shape("prompts", kind, prompt=prompt)
        response = self._find_response(prompt)
        if prompt == "instruction":
            return self._dialogue_shape("Alpaca", kind, prompt=prompt, response=response)
        return self._dialogue_shape("prompt and reply", kind, prompt=prompt, response=response)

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
        if self._present(["instruction", "prompt"]):
            candidates.remove("input")  # as in Alpaca, it is then what the task is about
        prompt = self._only_one(candidates, part="prompt", flag="prompt_field")
        if not prompt and self._present(RESPONSE + ANSWER_LISTS + _RARE_RESPONSE) and not self._earlier_rules:
            return self._only_one(_RARE_PROMPT, part="prompt", flag="prompt_field")
        return prompt

    def _find_response(self, prompt: str) -> str:
        if self._response_field:
            return self._response_field
        if prompt == "prompt" and "completion" in self._names:
            return "completion"
        response = self._only_one(RESPONSE + _REPLY_IDS, part="reply", flag="response_field")
        response = response or self._first_unused(ANSWER_LISTS, used=())
        if not response and not self._earlier_rules:
            response = self._only_one(_RARE_RESPONSE, part="reply", flag="response_field")
        if not response:
            raise self._refusal("none is recognised as the reply", "--data.response_field")
        return response

    def _dialogue_shape(
        self,
        name: str,
        kind: str,
        *,
        whole: str | None = None,
        prompt: str | None = None,
        response: str | None = None,
        rejected: str | None = None,
    ) -> RowShape:
        """Return a shape with these columns, and with the row's context, history, system and tools columns."""
        used = (whole, prompt, response, rejected, *self._named)
        context = None
        if prompt == "instruction":
            context = self._first_unused(["input", "context"], used)
        history = None
        if prompt:
            history = self._first_unused(["history"], used)
        shape = RowShape(
            name,
            whole=whole,
            prompt=prompt,
            context=context,
            response=response,
            rejected=rejected,
            system=self._first_unused(_EARLIER_SYSTEM if self._earlier_rules else _SYSTEM, used),
            history=history,
            tools=self._first_unused(["tools", "functions"], used),
            passages=tuple(self._context_fields),
        )
        if not prompt or prompt in CONVERSATION or shape.is_token_ids or self._earlier_rules:
            return shape
        return self._with_question_parts(shape, kind)

    def _with_question_parts(self, shape: RowShape, kind: str) -> RowShape:
        """Return the shape with the columns that are recognised as a passage, as options, or as reasoning."""
        used = (*shape.columns(), *self._named)
        passages = [name for name in self._present(_PASSAGES) if name not in used]
        other_prompts = [name for name in self._present(PROMPT) if name not in (*used, *passages)]
        # Options keep their form and their place, even if --data.context_field names them.
        taken = set(used).difference(self._context_fields)
        options = [name for name in self._names if _ONE_OPTION.fullmatch(name) and name not in taken]
        letters = [name for name in self._present(_LETTERS) if name not in taken]
        if len(letters) >= _FEWEST_LETTERS:
            options = letters
        elif len(options) < 2:
            options = [name for name in self._present(_OPTION_LISTS) if name not in taken][:1]
        reasoning = None
        if kind == "chat" and not shape.rejected:
            reasoning = self._first_unused(_REASONING, used)
        return replace(
            shape,
            passages=(*shape.passages, *passages),
            options=tuple(options),
            reasoning=reasoning,
            other_prompts=tuple(other_prompts),
        )

    def _present(self, candidates: Collection[str]) -> list[str]:
        return [name for name in candidates if name in self._names]

    def _first_unused(self, candidates: Collection[str], used: Collection[str | None]) -> str | None:
        for name in self._present(candidates):
            if name not in used:
                return name
        return None

    def _only_one(self, candidates: Collection[str], *, part: str, flag: str) -> str | None:
        """Return the candidate that the row has, if any. It is a problem if several could play this `part`."""
        found = [name for name in self._present(candidates) if name not in self._named]
        if not found:
            return None
        if len(found) > 1:
            flags = f"--data.{flag}"
            if part == "prompt":
                first = "instruction" if "instruction" in found else found[0]
                flags += f" (or, if the model should see both, put one first, as with --data.context_field {first})"
            self._problems[f"the {part} could be {' or '.join(found)}"] = flags
        return found[0]

    def _named_by_flag(self, name: str | None, *, flag: str) -> str | None:
        """Return the plain name of the column that a flag names. It is a problem if the row lacks it."""
        if not name:
            return None
        if plain_name(name) not in self._names:
            self._problems[f"none is called {name!r}"] = f"--data.{flag}"
        return plain_name(name)

    def _listing(self) -> str:
        if not self._names:
            return "the columns are all empty"
        return f"the columns are {listed([repr(name[:40]) for name in self._names])}"

    def _refusal(self, problem: str = "", flags: str = "") -> UnknownShape:
        """Return the error that names every problem that was found before, and this one."""
        problems = dict(self._problems)
        if problem:
            problems[problem] = flags
        noun = "column" if len(problems) == 1 else "columns"
        remedy = f"Name the {noun} with {' and '.join(problems.values())}."
        return UnknownShape(f"{self._listing()}, and {', and '.join(problems)}", remedy)
