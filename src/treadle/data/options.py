"""Defines the `--data.*` options."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from treadle.choices import check_choices
from treadle.data.readers.rows import plain_name
from treadle.errors import InputError, require
from treadle.flags import float_text, json_text, option

DEFAULT_MAX_PIXELS = 64_000_000
NO_TEMPLATE = "none"  # the value of --data.template that asks for plain text
# These are arguments of transformers' `apply_chat_template`, so they cannot be a template's variables.
RESERVED_VARIABLES = ("conversation", "chat_template", "tokenize", "add_generation_prompt", "continue_final_message")


@dataclass
class DataOptions:
    """Where the data is, and how it is read."""

    train: Any = option(None, holds="data")
    """Train on this file, folder, glob or hub data set (NAME[:CONFIG][@SPLIT]), or on a list or {source: weight}."""
    valid: Any = option(None, holds="data")
    """Validate on this data, which is given like --data.train. For several sets, pass {name: source}."""
    test: Any = option(None, holds="data")
    """Evaluate on this data once, at the end of the run. For several sets, pass {name: source}."""
    valid_share: float = option(0.0, identity=float_text)
    """Hold out this share of the training data, such as 0.05, for validation."""
    test_share: float = option(0.0, identity=float_text)
    """Hold out this share of the training data for the test at the end of the run."""
    prompt_field: str | None = option(None, token_cache=True)
    """Read the prompt from this column. A dotted path names a nested one. By default it is recognised by its name."""
    response_field: str | None = option(None, token_cache=True)
    """Read the reply from this column. By default the column is recognised by its name."""
    text_field: str | None = option(None, token_cache=True)
    """Read the whole text or conversation from this column. By default the column is recognised by its name."""
    encoding: str | None = option(None, token_cache=True)
    """Read the files in this text encoding, such as cp1252. By default the encoding is detected."""
    skip_bad_rows: bool = option(False, token_cache=True)
    """Skip and count rows that cannot be read, instead of refusing them."""
    max_length: int | None = None
    """Limit each sample, or each window in pretraining, to this many tokens. The default is the model's context."""
    overlong: Literal["drop", "cut", "refuse"] | None = option(
        None, token_cache=True, chat_only=True, identity=lambda choice: choice or "drop"
    )
    """Choose what happens to a row longer than --data.max_length. By default a few are dropped, or in classify cut."""
    template: str | None = option(None, holds="path", names=(NO_TEMPLATE,), prose=True)
    """Use this chat template: a Jinja file, Jinja text, another tokenizer, or `none` to train on plain text."""
    template_kwargs: dict[str, Any] = option({}, token_cache=True, chat_only=True, identity=json_text, prose=True)
    """Pass these variables to the chat template, as in {enable_thinking: false}. The model is saved with them."""
    system: str | None = option(None, token_cache=True, chat_only=True, prose=True)
    """Add this system message to the conversations that have none."""
    chat_prompts: bool | None = option(None, token_cache=True, chat_only=True)
    """In RL, true gives reward functions a string prompt as messages, and false samples from it as plain text."""
    last_reply_only: bool = option(False, token_cache=True, chat_only=True, identity=json_text)
    """Compute the loss only on the last assistant reply of each conversation."""
    shuffle: bool = option(True, identity=json_text)
    """Shuffle the training data for each epoch. With false, the rows keep the order of their files."""
    ramp_steps: int = option(0, identity=str)
    """Warm up the batch size: grow the batch linearly to --batch_size over this many steps."""
    stream: bool = False
    """Tokenize the training data as it is needed, with no cache."""
    cache: str | None = option(None, holds="path")
    """Keep the token cache in this folder. The default is treadle/ in the user's cache folder."""
    cache_gb: float = 50
    """Limit the token cache to this many GB, by deleting the entries that were used longest ago."""
    image_kwargs: dict[str, Any] = option({})
    """Change the image processor's settings, as in {do_image_splitting: false}. The model is saved with them."""
    max_image_pixels: int = option(DEFAULT_MAX_PIXELS, token_cache=True, chat_only=True)
    """Refuse an image with more pixels than this, before it is decoded."""
    fetch_images: bool = option(False, token_cache=True, chat_only=True)
    """Download the images that the data gives as web addresses."""
    _: KW_ONLY
    ignore_columns: str | list[str] = option([], token_cache=True)
    """Train as if the data lacked these columns, as in notes,label. Unknown keys in a message may be named too."""
    context_field: str | list[str] = option([], token_cache=True, chat_only=True)
    """Put these columns before the prompt, or before a classifier's text. By default they are recognised by name."""
    label_field: str | None = option(None, token_cache=True, chat_only=True)
    """Read a classifier's label from this column, or in other tasks whether a row is a good example (true or 1)."""
    label_separator: str | None = option(None, token_cache=True, chat_only=True)
    """Split a classifier's label at this text, such as a comma, so that a row can have several labels."""
    weight_field: str | None = option(None, token_cache=True)
    """Read a row's weight in the loss from this column, however large. By default it is recognised by its name."""
    chosen_field: str | None = option(None, token_cache=True, chat_only=True)
    """Read the chosen reply of a preference pair from this column. By default it is recognised by its name."""
    rejected_field: str | None = option(None, token_cache=True, chat_only=True)
    """Read the rejected reply of a preference pair from this column. By default it is recognised by its name."""
    image_field: str | None = option(None, token_cache=True, chat_only=True)
    """Read a row's images from this column. By default the column is recognised by its name."""
    image_root: str | None = option(None, holds="path", token_cache=True, chat_only=True)
    """Start relative image paths from this folder. The default is the folder of the data file."""
    window: int | None = option(None, token_cache=True, chat_only=True)
    """In sft and distill, cut a longer document into windows of this many tokens. The default is --data.max_length."""
    document_end: str | None = option(None, token_cache=True, prose=True)
    """End each document with this token, such as <|endoftext|>. The default is the model's end-of-text token."""

    def __post_init__(self) -> None:
        self.template_kwargs = self.template_kwargs or {}
        self.image_kwargs = self.image_kwargs or {}
        self._check_shares()
        require(
            self.max_length is None or self.max_length >= 2,
            f"--data.max_length must be at least 2, not {self.max_length}.",
        )
        require(self.window is None or self.window >= 2, f"--data.window must be at least 2, not {self.window}.")
        check_choices(self, prefix="data.")
        for key in RESERVED_VARIABLES:
            require(
                key not in self.template_kwargs,
                f"--data.template_kwargs cannot set {key}, because treadle sets it itself. Remove it.",
            )
        require(self.cache_gb >= 0, f"--data.cache_gb must be at least 0, not {self.cache_gb}.")
        require(self.ramp_steps >= 0, f"--data.ramp_steps must be at least 0, not {self.ramp_steps}.")
        require(
            not (self.text_field and (self.prompt_field or self.response_field)),
            "--data.text_field names the whole text, so it does not go with --data.prompt_field or "
            "--data.response_field. Pass either it or them.",
        )
        for name in self.named_columns:
            require(
                plain_name(name) not in self.ignored_names,
                f"--data.ignore_columns names {name!r}, which another flag names as a column to read. Remove one.",
            )
        self._check_encoding()

    @property
    def ignored_names(self) -> frozenset[str]:
        """Return the plain names in --data.ignore_columns."""
        return frozenset(_plain_names(self.ignore_columns))

    @property
    def context_names(self) -> list[str]:
        """Return the plain names in --data.context_field, in their order."""
        return _plain_names(self.context_field)

    @property
    def named_columns(self) -> list[str]:
        """Return every column that a flag names as one to read."""
        texts = [self.prompt_field, self.response_field, self.text_field, self.chosen_field, self.rejected_field]
        names = [*texts, self.label_field, self.weight_field, self.image_field, *self.context_names]
        return [name for name in names if name]

    def _check_shares(self) -> None:
        for role, source, share in (("valid", self.valid, self.valid_share), ("test", self.test, self.test_share)):
            require(0 <= share < 1, f"--data.{role}_share must be at least 0 and below 1, not {share}.")
            require(not share or source is None, f"Pass --data.{role} or --data.{role}_share, not both.")
        require(
            self.valid_share + self.test_share < 1,
            "--data.valid_share and --data.test_share leave nothing to train on: their sum must be below 1.",
        )

    def _check_encoding(self) -> None:
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(f"--data.encoding: {self.encoding!r} is not an encoding. Try utf-8 or cp1252.") from None


def _plain_names(names: str | list[str]) -> list[str]:
    """Return the names in a list, or in a text with commas between them, as columns are compared."""
    if isinstance(names, str):
        names = names.split(",")
    return [plain_name(name) for name in names if name.strip()]
