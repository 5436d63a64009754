"""Turns a sampled reply into its row of the output file, in a form that `sft` and `kto` read as it is."""

import json
from functools import cache

from treadle.commands.loaded_model import LoadedModel
from treadle.commands.replies.options import ReplyOptions
from treadle.data.formats.chat import Renderer
from treadle.data.formats.generated_rows import OWN_COLUMNS, is_generated
from treadle.data.formats.messages import Message
from treadle.data.formats.replies.parser import Expected, ReplyParser
from treadle.data.images.keys import MARK, PLACEHOLDER, images_in
from treadle.data.readers.rows import plain_name
from treadle.data.sample import Example
from treadle.report.jsonl import JsonObject
from treadle.rollout.envs.rendering import PARSER_CONTEXT_TOKENS
from treadle.rollout.rollout import Rollout

REPLY_COLUMNS = frozenset(["prompt_id", "prompt", "text", "truncated"])  # The row of every reply has these.


class RowWriter:
    """Makes the rows of one model's replies. `renderer` has the chat template and the variables of their prompts."""

    def __init__(self, model: LoadedModel, renderer: Renderer, options: ReplyOptions) -> None:
        self._model = model
        self._renderer = renderer
        self._options = options
        self._parser_for = cache(ReplyParser)

    def row(self, example: Example, rollout: Rollout, sample_index: int) -> JsonObject:
        """Return the row of a reply, which ends with the other columns of the prompt's own row."""
        row: JsonObject = {
            "prompt_id": example.id,
            "prompt": _prompt_of(example),
            "text": self._model.decode(rollout.tokens),
            "truncated": rollout.truncated,
        }
        taken_names = REPLY_COLUMNS
        # If the prompts are earlier rows for training, their labels and rewards must not pass for this reply's.
        if self._options.makes_training_rows or is_generated({"prompt", *example.columns}):
            taken_names = OWN_COLUMNS
            row["sample_index"] = sample_index
            row |= self._reward_columns(rollout)
            row |= self._tool_columns(example, rollout)
        row |= self._image_columns(example)

        for name, cell in example.columns.items():
            is_image_column = isinstance(cell, str) and MARK.search(cell)
            is_tools_column = "tools" in row and plain_name(name) == "tools"
            if is_image_column or is_tools_column:  # The row has these already.
                continue
            is_taken = plain_name(name) in taken_names or name in row
            row[f"data/{name}" if is_taken else name] = cell
        return _in_json_types(row)

    def _reward_columns(self, rollout: Rollout) -> JsonObject:
        if self._options.reward is None:
            return {}
        if rollout.reward is None:  # The reply is neither good nor bad, and a task leaves out a row of weight 0.
            return {"reward": None, "label": False, "weight": 0, "extras": rollout.extras}
        is_right = rollout.reward >= self._options.pass_reward
        return {"reward": rollout.reward, "label": is_right, "extras": rollout.extras}

    def _tool_columns(self, example: Example, rollout: Rollout) -> JsonObject:
        """Return the row's tools. A reply that calls one is also given as a message, which any template can write."""
        if not example.tools:
            return {}
        message = self._parsed_reply(example, rollout)
        if not message.get("tool_calls"):
            return {"tools": example.tools}
        return {"tools": example.tools, "turns": [message]}

    def _parsed_reply(self, example: Example, rollout: Rollout) -> Message:
        decode = self._model.decode
        tokens = [token for token in rollout.tokens if token not in self._model.stop_tokens]
        end_of_prompt = decode(rollout.prompt_tokens[-PARSER_CONTEXT_TOKENS:], special=True)
        parser = self._parser_for(self._renderer.for_row(example.columns))
        return parser.for_template(decode(tokens, special=True), end_of_prompt, Expected(tools=example.tools))

    def _image_columns(self, example: Example) -> JsonObject:
        keys = images_in(example.samples[0].tokens)
        if not keys:
            return {}
        assert self._model.images is not None
        return {"images": [self._model.images.store.address(key) for key in keys]}


def _prompt_of(example: Example) -> str | list[Message] | None:
    """Return all that the model saw. A string stays one if it can, since its form decides what a reward is given."""
    if example.conversation == [{"role": "user", "content": example.prompt}]:
        return example.prompt
    return example.conversation or example.prompt


def _in_json_types(row: JsonObject) -> JsonObject:
    """Return the row with null for NaN, with text for any other object, and with a placeholder for each image."""
    # `jsonl.plain` would also mask text that looks like a secret, and that would change the data.
    text = json.dumps(row, default=str, ensure_ascii=False)
    return json.loads(MARK.sub(PLACEHOLDER, text), parse_constant=lambda _: None)
