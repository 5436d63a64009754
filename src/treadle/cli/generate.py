"""Runs `treadle generate`, which replies to one prompt, to a file of prompts, or to each line that the user types."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jsonargparse import Namespace

import treadle
from treadle.cli.libraries import quieten_libraries
from treadle.cli.parsing import Parser
from treadle.cli.shared_flags import add_sampling_model
from treadle.errors import require
from treadle.terminal import printable

_SAMPLING_FLAGS = ("max_new_tokens", "temperature", "top_k", "top_p", "stop", "seed")


def generate(arguments: Sequence[str]) -> None:
    """Run `treadle generate`."""
    flags = _make_parser().parse(arguments)
    _check_flags(flags)
    quieten_libraries()
    generator = treadle.Generator(
        flags.model, device=flags.device, precision=flags.precision, template_kwargs=flags.template_kwargs
    )
    if flags.data is not None:
        path = generator.write_replies(
            flags.data,
            flags.to,
            prompt_field=flags.prompt_field,
            chat=flags.chat,
            system=flags.system,
            **_sampling_settings(flags),
        )
        print(path)
    elif flags.prompt is not None:
        _reply_to_turns(generator, [flags.prompt], flags)
    else:
        _reply_to_turns(generator, _read_turns(), flags)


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
        "--stop", action="append", default=[], help="End the reply at this string. The flag may be repeated."
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="Sample with this seed. The same seed gives the same reply."
    )
    return parser


def _check_flags(flags: Namespace) -> None:
    """Refuse flags that do not go together."""
    has_data = flags.data is not None
    has_output_file = flags.to is not None
    require(has_data == has_output_file, "--data and --to go together. Pass both, or neither.")
    require(not has_data or flags.prompt is None, "Pass --prompt or --data, not both.")
    require(flags.data or not flags.prompt_field, "--prompt_field needs --data, since it names a column of that file.")
    if flags.image:
        require(flags.chat, "--image needs the chat template, so it does not go with --chat false.")
        require(not has_data, "--image does not go with --data. Name each image in its own row of that file.")


def _sampling_settings(flags: Namespace) -> dict[str, Any]:
    return {name: flags[name] for name in _SAMPLING_FLAGS}


def _reply_to_turns(generator: "treadle.Generator", turns: Iterable[str], flags: Namespace) -> None:
    """Print the reply to each turn as it is sampled. Without the chat template, each turn is continued on its own."""
    messages: list[dict[str, Any]] = []
    if flags.system:
        messages.append({"role": "system", "content": flags.system})
    image_parts = [{"type": "image", "image": path} for path in flags.image]
    for turn in turns:
        if image_parts:
            messages.append({"role": "user", "content": [*image_parts, {"type": "text", "text": turn}]})
        else:
            messages.append({"role": "user", "content": turn})
        is_conversation = bool(image_parts) or (flags.chat and generator.has_chat_template)
        prompt = messages if is_conversation else turn
        reply = generator(prompt, chat=flags.chat, on_text=_print_piece, **_sampling_settings(flags))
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
