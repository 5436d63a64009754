"""Recognises text that has already been through the chat template, so that the template is not applied twice."""

from treadle.data.formats.endings import added_text
from treadle.data.formats.template import (
    QUESTION,
    QUESTION_MARK,
    REPLY,
    REPLY_MARK,
    Template,
    outside_tags,
    shared_length,
)

_SHORTEST_HEADER = 4  # characters; anything shorter is punctuation that any prompt may have


class RenderedText:
    """The signs by which a text is known to have been rendered with one chat template."""

    def __init__(self, template: Template) -> None:
        prompt = template.probe([QUESTION], prompt=True)
        before_question, _, after_question = prompt.partition(QUESTION_MARK)
        self._generation_header = after_question

        # This stands between a question and any reply. It lacks what the generation prompt adds for the last reply.
        conversation = template.probe([QUESTION, REPLY, QUESTION])
        later_turns = conversation.partition(QUESTION_MARK)[2]
        earlier_header = later_turns.partition(REPLY_MARK)[0]
        header_end = outside_tags(earlier_header, shared_length(after_question, earlier_header))
        self._reply_header = earlier_header[:header_end].strip()

        self._added_token = added_text(template.tokenizer)
        bos = template.tokenizer.bos_token or ""
        if not before_question.startswith(bos):
            bos = ""
        self._bos = bos
        self._opening = before_question.removeprefix(bos).lstrip()[:_SHORTEST_HEADER]

    def reply_start(self, prompt: str, reply: str) -> int:
        """Return where the reply starts in `prompt + reply`, or 0 if the prompt has not been through the template."""
        text = prompt + reply
        header_start = text.rfind(self._reply_header, 0, len(prompt) + len(self._generation_header))
        if len(self._reply_header) < _SHORTEST_HEADER or header_start < 0:
            return 0
        if not self._opens_like_the_template(prompt):
            return 0  # the prompt is a question that quotes a conversation
        turn = text[header_start:]
        header_length = outside_tags(turn, shared_length(turn, self._generation_header.lstrip()))
        return max(header_start + header_length, len(prompt))

    def _opens_like_the_template(self, prompt: str) -> bool:
        start = prompt.lstrip().removeprefix(self._bos).lstrip()
        if self._added_token.match(start):
            return True
        return bool(self._opening) and start.startswith(self._opening)

    def with_bos(self, text: str) -> str:
        """Return the text with the BOS that the template writes, which data sets often leave out."""
        if text.startswith(self._bos):
            return text
        return self._bos + text
