"""Token ids are the template's own, and exactly the replies and their end-of-turn tokens are scored."""

import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors
from transformers import ByT5Tokenizer

from treadle.data.formats.chat import prompt_tokens
from treadle.errors import InputError

import tiny

OPEN = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
NO_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    f"{TURN}{{% endfor %}}{OPEN}"
)
DROPS_SYSTEM = f"{{% for m in messages if m.role != 'system' %}}{TURN}{{% endfor %}}{OPEN}"
CLOSES_WITH_EOS = tiny.CHATML + "{% if not add_generation_prompt %}<|endoftext|>{% endif %}"
REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}" + OPEN
)


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def with_bos(tokenizer):
    tokenizer.bos_token = "<|endoftext|>"
    single = "<|endoftext|> $A"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, None, [("<|endoftext|>", 256)])
    return tokenizer


CONTENT = st.lists(st.sampled_from(["a", " ", "\n", "é", "assistant\n", "user", "<", "🙂"]), max_size=5).map(
    lambda parts: "".join(parts) + "x"
)


@given(
    turns=st.lists(st.tuples(CONTENT, CONTENT, st.booleans()), min_size=1, max_size=4),
    template=st.sampled_from([tiny.CHATML, NO_SYSTEM, CLOSES_WITH_EOS, TOOLS, REASONING]),
)
def test_each_wanted_reply_is_scored_once_after_its_generation_prompt(shared_read, turns, template):
    turns[-1] = (*turns[-1][:2], True)
    messages = [m for asked, said, wanted in turns for m in (user(asked), reply(said, weight=int(wanted)))]
    tokenizer, options = shared_read.tokenizer, {"template": template}
    if template == REASONING:
        options["template_kwargs"] = {"enable_thinking": False}
    (example,) = shared_read.open("chat", [{"messages": messages}], **options).feed(1).next()

    def own(messages, **more):
        settings = {"chat_template": template, "return_dict": False, "enable_thinking": False}
        return tokenizer.apply_chat_template(messages, **settings, **more)

    assert example.samples[-1].tokens.tolist() == own(messages)
    found = [
        (sample.tokens[: run.start()].tolist(), sample.tokens[run.start() : run.end()].tolist())
        for sample in example.samples
        for run in re.finditer(b"\x01+", sample.scored.tobytes())
    ]
    assert found == [
        (own(messages[:index], add_generation_prompt=True), [*message["content"].encode(), 258])
        for index, message in enumerate(messages)
        if message.get("weight")
    ]


def test_reasoning_is_scored_in_the_turn_that_wrote_it(read):
    messages = [user("Q"), reply("A", reasoning_content="R"), user("Q"), reply("B", thinking="S")]
    assert read("chat", [{"messages": messages}], template=REASONING) == [
        "[user\nQ]\n[assistant\n«<think>R</think>A]»\n",
        "[user\nQ]\n[assistant\nA]\n[user\nQ]\n[assistant\n«<think>S</think>B]»\n",
    ]


def test_a_reply_closes_the_reasoning_that_its_generation_prompt_opens(read, caplog):
    template = tiny.CHATML + "{% if add_generation_prompt %}<think>{% endif %}"
    rows = [{"prompt": "Q", "completion": text} for text in ("A", "<table>")]
    assert read("chat", rows, template=template) == [
        f"[user\nQ]\n[assistant\n<think>«</think>{text}]»\n" for text in ("A", "<table>")
    ]
    assert "have no reasoning, and teach the model to end it at once" in caplog.text


def test_an_eos_that_closes_the_conversation_is_not_the_end_of_the_turn(read):
    read.tokenizer.eos_token = "<|endoftext|>"
    marked = read("chat", [{"messages": [user("Q"), reply("A")]}], template=CLOSES_WITH_EOS)
    assert marked == ["[user\nQ]\n[assistant\n«A]»\n¶"]


@pytest.mark.parametrize("template", [NO_SYSTEM, DROPS_SYSTEM])
def test_a_system_message_reaches_a_model_that_has_no_such_role(read, caplog, template):
    rows = [{"system": "S", "prompt": "Q", "chosen": "A", "rejected": "B"}]
    assert read("pair", rows, template=template) == [f"[user\nS\n\nQ]\n[assistant\n«{text}]»" for text in "AB"]
    assert "system message moved" in caplog.text


def test_a_message_that_the_template_drops_is_reported(read):
    messages = [user("Q"), {"role": "system", "content": "Late"}, reply("A")]
    with pytest.raises(InputError, match="hold system messages, which the chat template does not write"):
        read("chat", [{"messages": messages}], template=DROPS_SYSTEM)


def tool_row(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    messages = [user("Q"), reply(None, tool_calls=[call]), {"role": "tool", "content": "T"}, reply("A")]
    schema = {"name": name, "parameters": dict.fromkeys(arguments, "text")}
    tools = [{"type": "function", "function": schema}]
    text = f"{json.dumps(tools)}[user\nQ]\n[assistant\n«{name}{json.dumps(arguments)}]»\n[tool\nT]\n[assistant\n«A]»\n"
    return {"messages": messages, "tools": tools}, text


def test_rows_with_different_tool_schemas_gain_no_null_keys(read, tmp_path):
    rows, texts = zip(tool_row("find", {"city": "Rome"}), tool_row("add", {"n": 1}), strict=True)
    pq.write_table(pa.Table.from_pylist(list(rows)), tmp_path / "rows.parquet")
    for source in (tiny.write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "rows.parquet"):
        assert read("chat", source, template=TOOLS) == list(texts)


def test_sharegpt_tool_calls_and_arguments_as_text_render_like_openai_ones(read):
    row, text = tool_row("find", {"city": "Rome"})
    call = json.dumps({"name": "find", "arguments": json.dumps({"city": "Rome"})})
    turns = [("human", "Q"), ("function_call", call), ("observation", "T"), ("gpt", "A")]
    shared = {
        "conversations": [{"from": r, "value": v} for r, v in turns],
        "tools": json.dumps([row["tools"][0]["function"]]),
    }
    assert read("chat", [shared], template=TOOLS) == [text]
    wants_text = TOOLS.replace("c.function.arguments | tojson", "'' + c.function.arguments")
    assert read("chat", [shared], template=wants_text) == [text]


def test_bos_appears_once(read):
    bos, row = "<|endoftext|>", {"prompt": "Q", "completion": "A"}
    read.tokenizer = with_bos(tiny.tokenizer("{{ bos_token }}" + tiny.CHATML))
    assert read("chat", [row]) == ["¶[user\nQ]\n[assistant\n«A]»\n"]
    assert prompt_tokens(read.tokenizer, [user("Q")]).count(256) == 1
    assert read("text", [{"text": "ab"}, {"text": f"{bos}cd<|im_end|>"}]) == ["¶«ab¶»", "¶«cd]»"]
    assert read("prompt", [row]) == ["¶[user\nQ]\n[assistant\n"]
    assert read("prompt", [row], template="none") == ["¶Q"]
    assert read("chat", [row], template="none") == ["¶Q«A]»"]
    read.tokenizer = with_bos(tiny.tokenizer(None))
    assert read("chat", [row]) == ["¶Q«A]»"]


def test_the_eos_is_scored_though_it_is_also_the_pad_token(read):
    read.tokenizer = tiny.tokenizer(None)
    assert read.tokenizer.pad_token_id == read.tokenizer.eos_token_id
    assert read("chat", [{"question": "Q ", "answer": "A"}]) == ["Q «A]»"]


def test_a_tokenizer_without_offsets_gets_the_same_mask(read):
    read.tokenizer = ByT5Tokenizer(extra_ids=0)
    rows = [{"messages": [user("Q"), reply("A"), user("q"), reply("B")]}]
    assert read("chat", rows, template="none") == ["Q«A</s>»q«B</s>»"]


def test_a_tokenizer_saved_with_truncation_cuts_nothing(read):
    read.tokenizer.backend_tokenizer.enable_truncation(3)
    assert read("text", [{"text": "abcdef"}]) == ["a«bcdef¶»"]


def test_the_date_in_a_template_does_not_change_between_starts(read):
    marked = read("prompt", [{"prompt": [user("Q")]}], template="{{ strftime_now('%d %Y') }}" + tiny.CHATML)
    assert marked == ["01 2025[user\nQ]\n[assistant\n"]


def test_an_own_template_is_read_from_a_file(read, tmp_path):
    rows = [{"question": "Q", "answer": "A"}]
    (tmp_path / "own.jinja").write_text(TOOLS)
    assert read.open("chat", rows, template=str(tmp_path / "own.jinja")).config.renderer.template.source == TOOLS


@pytest.mark.parametrize("template", ["missing.jinja", "{% for", "{{ 1 }}"])
def test_an_own_template_is_checked(read, template):
    with pytest.raises(InputError, match=r"--data\.template"):
        read.open("chat", [{"question": "Q", "answer": "A"}], template=template)


def call(name, **arguments):
    return {"function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    ("template", "messages", "lost"),
    [
        ("{{ tools | tojson }}" + tiny.CHATML, [reply("I will look.", tool_calls=[call("look")])], "tool calls"),
        (
            TOOLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
            [reply("", tool_calls=[call("look", n=1), call("look", n=2)])],
            "tool calls",
        ),
        (
            TOOLS.replace("in messages", "in messages if m.role != 'tool'"),
            [reply("", tool_calls=[call("look")]), {"role": "tool", "content": "4"}, reply("It is 4")],
            "tool messages",
        ),
    ],
)
def test_a_loss_is_noticed_though_the_same_words_stand_elsewhere(read, template, messages, lost):
    with pytest.raises(InputError, match=f"hold {lost}.* does not write"):
        read("chat", [{"messages": [user("Q"), *messages]}], template=template)


def test_arguments_never_become_a_python_literal(read):
    row, text = tool_row("find", {"city": "Rome"})
    assert read("chat", [row], template=TOOLS.replace("arguments | tojson", "arguments")) == [text]


def test_a_system_message_that_is_written_only_into_a_final_user_turn(read):
    template = (
        "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}\n"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}"
        "{{ m.content }}<|im_end|>\n{% endfor %}" + OPEN
    )
    rows = [{"system": "S", "messages": [user("Q"), reply("A"), user("q")]}]
    assert read("chat", rows, template=template) == ["[user\nS: Q]\n[assistant\n«A]»\n"]
    assert read("prompt", rows, template=template) == ["[user\nQ]\n[assistant\nA]\n[user\nS: q]\n[assistant\n"]


def test_a_reply_that_opens_the_conversation_is_scored_from_its_first_letter(read):
    rows = [{"messages": [reply(text)]} for text in ("Xq", "Hello")]
    assert read("chat", rows) == ["[assistant\n«Xq]»\n", "[assistant\n«Hello]»\n"]


def test_a_reply_starts_at_its_generation_prompt_though_finishing_it_rewrites_the_turns_before(read):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}{% if loop.last or messages[-1].role != 'assistant' %}"
        "{{ m.reasoning_content }}{% endif %}final:{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}" + OPEN
    )
    rows = [{"messages": [user("Q"), reply("A", thinking="R"), user("q"), reply("B")]}]
    assert read("chat", rows, template=template) == [
        "[user\nQ]\n[assistant\n«Rfinal:A]»\n[user\nq]\n[assistant\n«final:B]»\n"
    ]


def test_reasoning_reaches_a_template_that_calls_it_thinking(read):
    rows = [{"messages": [user("Q"), reply("A", thinking="R")]}]
    template = REASONING.replace("reasoning_content", "thinking")
    assert read("chat", rows, template=template) == ["[user\nQ]\n[assistant\n«<think>R</think>A]»\n"]


def test_a_special_token_in_reasoning_or_a_call_is_counted(read, caplog):
    replies = (reply("A", thinking="<|im_end|>"), reply("", tool_calls=[call("say", text="<|im_end|>")]))
    read("chat", [{"messages": [user("Q"), reply]} for reply in replies], template=TOOLS)
    assert "2 of 2 rows hold the text of a special token" in caplog.text


def test_a_pair_whose_earlier_replies_cannot_be_scored_is_refused(read):
    sides = {side: [user("Q"), reply(side), user("q"), reply("A")] for side in ("chosen", "rejected")}
    with pytest.raises(InputError, match="last_reply_only"):
        read("pair", [sides], template=REASONING)
    assert len(read("pair", [sides], template=REASONING, last_reply_only=True)) == 2


def test_a_template_variable_cannot_be_an_argument_of_the_renderer(read):
    with pytest.raises(InputError, match="cannot set tokenize"):
        read("chat", [{"question": "Q", "answer": "A"}], template_kwargs={"tokenize": True})


def test_the_recipe_for_tools_writes_schemas_calls_and_results(read, caplog):
    template = str(Path(__file__).parents[3] / "recipes" / "chatml-tools.jinja")
    calls = reply("Wait.", tool_calls=[call("find", city="Zürich"), call("now")])
    messages = [user("Q"), calls, {"role": "tool", "content": {"ok": True}}, reply("A")]
    rows = [{"system": "S", "tools": [{"name": "find"}], "messages": messages}, {"question": "Q", "answer": "A"}]
    assert read("chat", rows, template=template) == [
        '[system\nS\n\nYou can call these tools:\n<tools>\n{"name": "find"}\n</tools>\n'
        'To call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>.]\n'
        '[user\nQ]\n[assistant\n«Wait.\n<tool_call>{"name": "find", "arguments": {"city": "Zürich"}}</tool_call>\n'
        '<tool_call>{"name": "now", "arguments": {}}</tool_call>]»\n[tool\n{"ok": true}]\n[assistant\n«A]»\n',
        "[user\nQ]\n[assistant\n«A]»\n",
    ]
    assert not caplog.messages
