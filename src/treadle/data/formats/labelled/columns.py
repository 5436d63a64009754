"""Decides from the names of a row's columns which of them hold a classifier's texts, and which its label."""

from collections.abc import Collection
from dataclasses import dataclass

from treadle.data.findings import Findings
from treadle.data.formats.columns import CONVERSATION, TEXT, UnknownShape, listed
from treadle.data.formats.fields import WEIGHTS
from treadle.data.options import DataOptions
from treadle.data.readers.rows import plain_name

CHATS = "conversations"  # This word begins the description of rows that get the chat template.

_TEXTS = (
    *CONVERSATION,
    *TEXT,
    *("sentence", "review", "comment", "comment_text", "tweet", "body", "message", "utterance"),
    *("query", "question", "prompt", "input"),
)
_TEXT_PAIRS = (
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_1", "text_2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("sentence_1", "sentence_2"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("prompt", "completion"),
    ("prompt", "response"),
)
# Of these, the first that a row has is its label. Some data sets have a name in `label_text` and its number in `label`.
_USUAL_LABELS = ("label_text", "label_name", "label", "labels")
# One of these is the label only if the row has no other.
_OTHER_LABELS = (
    *("category", "categories", "class", "classes", "intent", "sentiment", "polarity", "target", "gold_label"),
    *("emotion", "emotions", "topic", "topics", "tag", "tags"),
)
_CHAT_COLUMNS = ("system", "tools")
_IDENTIFIER_WORDS = frozenset(["id", "idx", "index", "uid", "uuid", "unnamed:", "column"])

# A table's header is recognised by these names, beside those that every task knows.
HEADER_NAMES = frozenset([*_TEXTS, *_USUAL_LABELS, *_OTHER_LABELS]).union(*_TEXT_PAIRS)


@dataclass(frozen=True)
class LabelledShape:
    """The plain names of the columns that a classifier's row is read from."""

    texts: tuple[str, ...]  # The last is the second text of a pair, and all the others together are its first.
    labels: tuple[str, ...]  # one column; or a column of 0 and 1 for each label; or none, where labels are predicted

    def describe(self, *, is_chat: bool = False) -> str:
        """Return the words that tell the user which columns are read."""
        noun = "texts" if len(self.texts) == 1 else "pairs of texts"
        if is_chat:
            noun = CHATS
        description = f"{noun} ({listed(list(self.texts))})"
        if self.labels:
            description += f" with labels ({listed(list(self.labels))})"
        return description


def has_chats(findings: Findings) -> bool:
    """Return whether any of a source's rows was read as a conversation."""
    return any(description.startswith(CHATS) for description in findings.shapes)


class LabelledColumns:
    """The plain names of a row's columns, without those in --data.ignore_columns."""

    def __init__(self, names: Collection[str], options: DataOptions) -> None:
        self._names = names
        self._options = options

    def shape(self, *, has_labels: bool) -> LabelledShape:
        """Return the columns to read, or raise `UnknownShape` if the names do not tell."""
        if self._options.weight_field:
            self._named_by_flag(self._options.weight_field, flag="weight_field")
        named_labels = self._named_labels()
        texts = self._find_texts(labels=named_labels)
        if not has_labels:
            return LabelledShape(texts=texts, labels=())
        return LabelledShape(texts=texts, labels=named_labels or (self._find_label(texts),))

    def _named_labels(self) -> tuple[str, ...]:
        given = self._options.label_field
        if not given:
            return ()
        if plain_name(given) in self._names:
            return (plain_name(given),)
        return tuple(self._named_by_flag(name, flag="label_field") for name in given.split(","))

    def _find_texts(self, *, labels: tuple[str, ...]) -> tuple[str, ...]:
        options = self._options
        context = [self._named_by_flag(name, flag="context_field") for name in options.context_names]
        named = []
        for flag in ("text_field", "prompt_field", "response_field"):
            given = getattr(options, flag)
            if given:
                named.append(self._named_by_flag(given, flag=flag))
        if options.text_field or options.prompt_field:
            return (*context, *named)

        taken = (*context, *named, *labels)
        free = [name for name in self._names if name not in taken]
        pairs = [pair for pair in _TEXT_PAIRS if set(pair) <= set(free)]
        if len(pairs) == 1 and not named:
            return (*context, *pairs[0])
        candidates = [name for name in free if name in _TEXTS]
        if not candidates:  # Any other known name is that of a label, or of half a pair.
            candidates = [name for name in self._informative(free) if name not in HEADER_NAMES]
        remedy = "Name its column with --data.text_field. For a pair, name the first text with --data.context_field."
        return (*context, self._only_one(candidates, part="text", remedy=remedy), *named)

    def _find_label(self, texts: tuple[str, ...]) -> str:
        free = [name for name in self._names if name not in texts]
        for name in _USUAL_LABELS:
            if name in free:
                return name
        candidates = [name for name in free if name in _OTHER_LABELS] or self._informative(free)
        return self._only_one(candidates, part="label", remedy="Name its column with --data.label_field.")

    def _informative(self, names: list[str]) -> list[str]:
        """Return the columns that could hold a text or a label, which an id or a weight does not."""
        reserved = (*WEIGHTS, *_CHAT_COLUMNS, plain_name(self._options.weight_field))
        return [name for name in names if name not in reserved and _IDENTIFIER_WORDS.isdisjoint(name.split("_"))]

    def _only_one(self, candidates: list[str], *, part: str, remedy: str) -> str:
        if not candidates:
            raise self._refusal(f"none is recognised as the {part}", remedy)
        if len(candidates) > 1:
            raise self._refusal(f"the {part} could be any of {listed(candidates)}", remedy)
        return candidates[0]

    def _named_by_flag(self, name: str, *, flag: str) -> str:
        if plain_name(name) not in self._names:
            raise self._refusal(f"none is called {name!r}", f"Name the column with --data.{flag}.")
        return plain_name(name)

    def _refusal(self, problem: str, remedy: str) -> UnknownShape:
        columns = listed([repr(name[:40]) for name in self._names]) or "all ignored"
        return UnknownShape(f"the columns are {columns}, and {problem}", remedy)
