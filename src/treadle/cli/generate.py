"""Runs `treadle generate`, which replies to one prompt, to a file of prompts, or to each line that the user types."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

import treadle
from treadle.cli.libraries import quieten_libraries
from treadle.cli.parsing import Parser
from treadle.cli.shared_flags import add_data_flags, add_sampling_model, refuse_unknown_data_flags
from treadle.cli.task_options import build_options, texts_as_typed
from treadle.cli.typed_flags import typed_flags
from treadle.commands.replies.options import ReplyOptions
from treadle.data.options import DataOptions
from treadle.errors import require
from treadle.flags import declared_flags
from treadle.terminal import printable

_SETTINGS = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "stop", "seed", "chat", "system", "schema"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
# These fields of `DataOptions` are flags of this command too. The first apply to any prompt, and the others to a file.
_PROMPT_FLAGS = ("template", "image_kwargs", "max_image_pixels", "fetch_images")
_FILE_FLAGS = (
    *("text_field", "response_field", "image_field", "image_root", "ignore_columns", "encoding", "skip_bad_rows"),
    *("context_field", "max_length", "overlong", "cache", "cache_gb"),
)


def generate(arguments: Sequence[str]) -> None:
    """Run `treadle generate`."""
    parser = _make_parser()
    refuse_unknown_data_flags(parser, arguments, _PROMPT_FLAGS + _FILE_FLAGS)
    flags = parser.parse(arguments)
    _check_flags(flags, defaults=parser.get_defaults())
    reply_options = _reply_options(parser, arguments, flags)
    quieten_libraries()
    keywords = {name: flags[name] for name in ("device", "precision", "quantize", "template_kwargs", *_SETTINGS)}
    data_flags = {name: flags[name] for name in (*_PROMPT_FLAGS, *_FILE_FLAGS, "prompt_field")}
    keywords["data_options"] = DataOptions(**data_flags)
    if flags.data is not None:
        treadle.generate(flags.model, flags.data, flags.to, **keywords, **vars(reply_options))
        print(Path(flags.to).expanduser())
        return
    generator = treadle.Generator(flags.model, **keywords)
    turns = _read_turns() if flags.prompt is None else [flags.prompt]
    _reply_to_turns(generator, turns, flags)


def _reply_options(parser: Parser, arguments: Sequence[str], flags: Namespace) -> ReplyOptions:
    """Return the flags of rejection sampling, whose values are read as a task reads them."""
    texts = texts_as_typed([], typed_flags(arguments, parser.groups_of_flags), parser.text_flags)
    for name in texts.keys() & {"reward", "judge.rubric"}:
        flags[name] = texts[name]
    problems: list[str] = []
    options = build_options(ReplyOptions, flags, problems)
    require(not problems, " ".join(problems))
    return options


def _make_parser() -> Parser:
    parser = Parser("generate", description="Reply to a prompt or to a file of prompts. Without either, chat.")
    add_sampling_model(parser)
    parser.add_argument(
        "--prompt", help="Reply to this prompt. Without it, each line of the input is a turn of a chat."
    )
    parser.add_argument(
        "--image", action="append", default=[], help="Add this image to the first turn. The flag may be repeated."
    )
    parser.add_argument(
        "--data", help="Reply to this file of prompts, which has rows as RL takes them, or one prompt on each line."
    )
    parser.add_argument("--to", help="Write the replies to --data into this JSON Lines file.")
    parser.add_argument(
        "--prompt_field", help="Read the prompt from this column of --data. By default it is recognised by its name."
    )
    parser.add_argument("--chat", type=bool, default=True, help="Use the model's chat template, if it has one.")
    parser.add_argument("--system", help="Begin the conversation with this system message.")
    parser.add_argument("--max_new_tokens", type=int, default=256, help="Limit each reply to this many tokens.")
    parser.add_argument(
        "--temperature", type=float, default=1.0, help="Sample at this temperature. With 0, decoding is greedy."
    )
    parser.add_argument(
        "--top_k", type=int, default=0, help="Sample only from the k likeliest tokens. With 0, there is no such limit."
    )
    parser.add_argument(
        "--top_p", type=float, default=1.0, help="Sample only from the likeliest tokens whose probabilities sum to p."
    )
    parser.add_argument(
        "--min_p",
        type=float,
        default=0.0,
        help="Leave out each token whose probability is below this share of the likeliest token's.",
    )
    _add_penalties(parser)
    parser.add_argument(
        "--schema",
        help="""Structured output: hold each reply to this JSON schema, a file or JSON. '{"type": "object"}' is JSON """
        "mode.",
    )
    parser.add_argument(
        "--stop", action="append", default=[], help="End the reply at this string. The flag may be repeated."
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="Sample with this seed. The same seed gives the same reply."
    )
    parser.add_class_arguments(ReplyOptions)
    add_data_flags(parser, _PROMPT_FLAGS + _FILE_FLAGS)
    return parser


def _add_penalties(parser: Parser) -> None:
    parser.add_argument(
        "--frequency_penalty",
        type=float,
        default=0.0,
        help="Subtract this, from -2 to 2, from a token's logit for each time that the reply has the token already.",
    )
    parser.add_argument(
        "--presence_penalty",
        type=float,
        default=0.0,
        help="Subtract this, from -2 to 2, from the logit of each token that the reply has already.",
    )
    parser.add_argument(
        "--repetition_penalty",
        type=float,
        default=1.0,
        help="Make the tokens of the prompt and the reply less likely by this factor on their logits; 1 is off.",
    )


def _check_flags(flags: Namespace, *, defaults: Namespace) -> None:
    """Refuse, in one message, all flags that do not go together or that would have no effect."""

    def given(*names: str) -> str:
        changed = [name for name in names if flags[name] != defaults[name]]
        return ", ".join(
            f"--data.{name}" if name in (*_PROMPT_FLAGS, *_FILE_FLAGS) else f"--{name}" for name in changed
        )

    has_data = flags.data is not None
    has_output_file = flags.to is not None
    for_files = given("prompt_field", *_FILE_FLAGS, *(name for name, _ in declared_flags(ReplyOptions)))
    for_images = given("image_kwargs", "max_image_pixels", "fetch_images")
    for_sampling = given("top_k", "top_p", "min_p")  # A seed asks for a repeatable reply, which a greedy one is.
    for_chats = given("system", "template_kwargs", "template", "image")
    problems = []
    if has_data != has_output_file:
        problems.append("--data and --to go together. Pass both, or neither.")
    if has_data and flags.prompt is not None:
        problems.append("Pass --prompt or --data, not both.")
    if has_data and flags.image:
        problems.append("--image does not go with --data. Name each image in its own row of that file.")
    if for_files and not has_data:
        problems.append(f"Without a file of prompts (--data), {for_files} would have no effect.")
    if for_images and not (has_data or flags.image):
        problems.append(f"Without --image or --data, {for_images} would have no effect.")
    if for_sampling and flags.temperature == 0:
        problems.append(f"--temperature 0 always takes the likeliest token, so {for_sampling} would have no effect.")
    if for_chats and not flags.chat and not has_data:  # A file may hold conversations, which get the template.
        problems.append(f"--chat false continues plain text, so {for_chats} would have no effect.")
    require(not problems, "\n".join(problems))


def _reply_to_turns(generator: "treadle.Generator", turns: Iterable[str], flags: Namespace) -> None:
    """Print the reply to each turn as it is sampled. Without the chat template, each turn is continued on its own."""
    messages: list[dict[str, Any]] = []
    image_parts = [{"type": "image", "image": path} for path in flags.image]
    for turn in turns:
        if image_parts:
            messages.append({"role": "user", "content": [*image_parts, {"type": "text", "text": turn}]})
        else:
            messages.append({"role": "user", "content": turn})
        is_conversation = bool(image_parts) or (flags.chat and generator.has_chat_template)
        prompt = messages if is_conversation else turn
        reply = generator(prompt, on_text=_print_piece)
        print()
        messages.append({"role": "assistant", "content": reply})
        image_parts = []  # only the first turn has the images


def _print_piece(text: str) -> None:
    """Print a piece of a reply at once. Control characters are spelled out for a terminal, but not for a pipe."""
    if sys.stdout.isatty():
        text = printable(text)
    print(text, end="", flush=True)


def _read_turns() -> Iterator[str]:
    """Yield each line of the input that is not blank."""
    marker = "> " if sys.stdin.isatty() else ""
    while True:
        try:
            line = input(marker)
        except EOFError:
            return
        if line.strip():
            yield line
