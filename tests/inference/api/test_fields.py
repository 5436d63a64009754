"""A field of a request is honoured, or the client gets its API's error, which names the field."""

import json
from functools import cache
from pathlib import Path

import pytest
from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from scripted_service import HI

from treadle.data.formats.chat import Renderer
from treadle.inference.api.chat import ApiError
from treadle.inference.api.chat_completions import ChatCompletions
from treadle.inference.api.fields import Fields
from treadle.inference.text import Decoder
from treadle.rollout.envs.conversation import Conversation
from treadle.rollout.envs.rendering import TurnRenderer

import tiny

CHAT, RESPONSES, MESSAGES, RAW = "chat/completions", "responses", "messages", "completions"
BODIES = {CHAT: {"messages": HI}, RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": HI}, RAW: {"prompt": "Hi"}}
SDK_TYPES = {
    CHAT: ChatParams,
    RESPONSES: ResponseCreateParamsBase,
    MESSAGES: MessageCreateParamsBase,
    RAW: CompletionCreateParamsBase,
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTIONS = [{"name": "add", "parameters": SCHEMA, "strict": True}, {"name": "look", "parameters": SCHEMA}]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
TOOLS = {
    CHAT: CHAT_TOOLS,
    RESPONSES: [{"type": "function", **function} for function in FUNCTIONS],
    MESSAGES: [
        {"type": "custom", "name": "add", "input_schema": SCHEMA, "strict": True},
        {"name": "look", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}},
    ],
}
ONLY_ADD = {"must_call": True, "only_tool": "add", "parallel_calls": False}
NAMED_ADD = {"type": "function", "function": {"name": "add"}}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "min_p": 0.1, "seed": 3, "repetition_penalty": 1.2}
SAMPLING |= {"frequency_penalty": -1, "presence_penalty": 2}


def post(server, route, **fields):
    return server.http.post(route, content=json.dumps(BODIES[route] | fields))


def with_tools(route, **fields):
    return route, {"tools": TOOLS[route], **fields}


@pytest.mark.parametrize(
    ("route", "fields", "expected"),
    [
        *[(route, SAMPLING, {"sampling": SAMPLING}) for route in BODIES],
        *[(*with_tools(route), {"tools": CHAT_TOOLS, "strict_tools": ("add",)}) for route in TOOLS],
        (CHAT, {"logit_bias": {"5": -100, "6": 0}}, {"sampling": {"logit_bias": ((5, -100),)}}),
        (CHAT, {"max_completion_tokens": None, "max_tokens": 4}, {"max_tokens": 4}),
        (CHAT, {"max_completion_tokens": 3, "max_tokens": 4}, {"max_tokens": 3}),
        (CHAT, {"top_k": -1, "temperature": 1e-300}, {"sampling": {"top_k": 0, "temperature": 0}}),
        (CHAT, {"logprobs": True, "top_logprobs": 2}, {"logprobs": True, "sampling": {"top_logprobs": 2}}),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, {"logprobs": True}),
        (RAW, {"logprobs": 0}, {"logprobs": True, "raw_prompt": "Hi", "max_tokens": 16}),
        (CHAT, {"response_format": {"type": "json_object"}}, {"schema": {"type": "object"}}),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, {"schema": SCHEMA}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}}, {"schema": SCHEMA}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, {"schema": SCHEMA}),
        (*with_tools(CHAT, tool_choice=NAMED_ADD), ONLY_ADD),
        (*with_tools(RESPONSES, tool_choice={"type": "function", "name": "add"}), ONLY_ADD),
        (*with_tools(MESSAGES, tool_choice={"type": "tool", "name": "add"}), ONLY_ADD),
        (CHAT, {"functions": FUNCTIONS, "function_call": {"name": "add"}}, {"tools": CHAT_TOOLS, **ONLY_ADD}),
        (*with_tools(CHAT, tool_choice="none"), {"forbids_calls": True, "tools": CHAT_TOOLS}),
        (*with_tools(MESSAGES, tool_choice={"type": "none"}), {"forbids_calls": True}),
        (
            *with_tools(RESPONSES, tool_choice="required", parallel_tool_calls=False),
            {"must_call": True, "parallel_calls": False},
        ),
        (
            *with_tools(MESSAGES, tool_choice={"type": "any", "disable_parallel_tool_use": True}),
            {"must_call": True, "parallel_calls": False},
        ),
        (
            *with_tools(
                CHAT, tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED_ADD]}}
            ),
            {"must_call": True, "tools": CHAT_TOOLS[:1]},
        ),
    ],
)
def test_a_field_reaches_the_service(server, route, fields, expected):
    answer = post(server, route, **fields)
    assert answer.status_code == 200, answer.text
    (request,) = server.service.requests
    assert {name: getattr(request, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"user": "u", "store": True, "metadata": {"a": "b"}, "service_tier": "flex", "modalities": ["text"]}),
        (CHAT, {"tools": [], "tool_choice": "none", "stop": [], "logit_bias": {}, "logprobs": False, "new": None}),
        (CHAT, {"response_format": {"type": "text"}, "verbosity": "medium", "n": 1, "parallel_tool_calls": True}),
        (RESPONSES, {"include": [], "truncation": "disabled", "background": False, "reasoning": {"summary": "auto"}}),
        (MESSAGES, {"cache_control": {"type": "ephemeral"}, "thinking": {"type": "adaptive"}, "speed": "fast"}),
        (RAW, {"best_of": 1, "echo": False, "suffix": ""}),
    ],
)
def test_fields_that_ask_for_nothing_leave_the_request_as_it_is(server, route, fields):
    assert post(server, route).status_code == 200
    assert post(server, route, **fields).status_code == 200
    plain, other = server.service.requests
    assert other == plain


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def calling(arguments):
    return [*HI, {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        *[(route, {"colour": "red"}, "colour") for route in BODIES],
        (CHAT, {"stream_options": {"colour": 1}}, "stream_options.colour"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "a", "colour": 1}}]}, "tools[0].function.colour"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        (CHAT, {"tools": CHAT_TOOLS * 2}, "tools[2].function.name"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": CHAT_TOOLS[1:], "tool_choice": NAMED_ADD}, "tool_choice.function.name"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format.json_schema.schema"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"n": True}, "n"),
        (CHAT, {"stream": "yes"}, "stream"),
        (CHAT, {"logit_bias": {"word": 1}}, "logit_bias"),
        (CHAT, {"stop": "\ud83d"}, "stop"),
        (CHAT, {"metadata": {"\ud83d": "a"}}, "metadata.?"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud83d"}]}, "messages[0].content"),
        (CHAT, {"messages": calling('{"a": "\\ud83d"}')}, "messages[1].tool_calls[0].function.arguments.a"),
        (CHAT, {"temperature": float("nan")}, "temperature"),
        (CHAT, {"temperature": 10**400}, "temperature"),
        (CHAT, {"seed": 2**64}, "seed"),
        (CHAT, {"metadata": nested(70)}, "metadata" + "[0]" * 64),
        (CHAT, {"messages": HI * 2001}, "messages"),
        (CHAT, {"stop": ["a"] * 65}, "stop"),
        (CHAT, {"tools": [{"name": f"tool{number}"} for number in range(513)]}, "tools"),
        (CHAT, {"tools": [{"name": "a", "parameters": {"description": "a" * 200_000}}]}, "tools[0].parameters"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPONSES, {"reasoning": {"summary": "concise"}}, "reasoning.summary"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input"),
        (MESSAGES, {"n": 2}, "n"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        (MESSAGES, {"thinking": {"type": "between_tools"}}, "thinking.type"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "text", "text": "a", "b": 1}]}]}, "messages"),
        (RAW, {"prompt": [1] * 300_000}, "prompt"),
        (RAW, {"suffix": "end"}, "suffix"),
        (RAW, {"best_of": 3}, "best_of"),
        (RAW, {"echo": True, "logprobs": 1}, "echo"),
        (RAW, {"prompt": ["a"] * 65, "n": 2}, "prompt"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named_before_any_work_is_done(server, route, fields, param):
    answer = post(server, route, **fields)
    error = answer.json()["error"]
    assert (answer.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert route != MESSAGES or param in error["message"]
    assert server.service.requests == []


@pytest.mark.parametrize(("route", "param"), [(RESPONSES, "text.format"), (MESSAGES, "output_config.format")])
def test_a_services_refusal_names_the_field_as_the_clients_api_does(server, route, param):
    server.service.error = ApiError("`response_format` cannot be honoured.", param="response_format")
    error = post(server, route).json()["error"]
    assert (error["param"], error["message"]) == (param, f"`{param}` cannot be honoured.")


@pytest.mark.parametrize("route", SDK_TYPES)
def test_every_field_of_the_sdk_is_read_and_is_in_the_docs(server, route):
    docs = (Path(__file__).parents[3] / "docs/reference/api.md").read_text()
    for name in SDK_TYPES[route].__annotations__:
        answer = post(server, route, **{name: [[1.5]]})
        assert answer.status_code == 400, name
        assert (
            answer.json()["error"]["code"] != "unknown_parameter" if route != MESSAGES else "knows" not in answer.text
        )
        assert f"`{name}`" in docs or f"`{name}." in docs


@pytest.mark.parametrize(
    ("content", "status"),
    [(b"", 400), (b"[]", 400), (b"\xff{", 400), (b"[" * 100_000, 400), (b"1" * 5000, 400), (b"[]," * 2**20, 413)],
    ids=["empty", "list", "not UTF-8", "deep", "long number", "many values"],
)
def test_a_body_that_is_no_json_object_is_refused(server, content, status):
    assert server.http.post(CHAT, content=content).status_code == status


@cache
def conversation_with(template):
    tokenizer = tiny.tokenizer(template)
    return Conversation(TurnRenderer(Renderer(tokenizer, stop_tokens=[258])), Decoder(tokenizer), (258,), 512)


def prompt_of(template, **fields):
    conversation = conversation_with(template)
    (request,) = ChatCompletions(Fields({"messages": HI} | fields)).requests
    return conversation.decode(conversation.prompt(request), special=True)


THOUGHTS = tiny.CHATML.replace(
    "{{ m['content'] }}",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m['content'] }}",
)
SWITCHED = THOUGHTS + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
ALWAYS_REASONS = THOUGHTS + "{% if add_generation_prompt %}<think>{% endif %}"
WITH_EFFORT = "Effort: {{ reasoning_effort | default('medium') }}. " + tiny.CHATML


def test_the_effort_of_reasoning_reaches_a_template_that_reads_it():
    assert prompt_of(WITH_EFFORT, reasoning_effort="high").startswith("Effort: high.")
    assert prompt_of(SWITCHED, reasoning_effort="none").endswith("<think></think>")
    assert prompt_of(SWITCHED, reasoning_effort="low").endswith("assistant\n")
    assert prompt_of(tiny.CHATML, reasoning_effort="none") == prompt_of(tiny.CHATML)
    assert prompt_of(tiny.CHATML, chat_template_kwargs={"enable_thinking": False}) == prompt_of(tiny.CHATML)


@pytest.mark.parametrize(
    ("template", "fields", "param"),
    [
        (tiny.CHATML, {"reasoning_effort": "high"}, "reasoning_effort"),
        (ALWAYS_REASONS, {"reasoning_effort": "none"}, "reasoning_effort"),
        (tiny.CHATML, {"verbosity": "low"}, "verbosity"),
        (tiny.CHATML, {"chat_template_kwargs": {"colour": "red"}}, "chat_template_kwargs.colour"),
        (tiny.CHATML, {"messages": [{**HI[0], "colour": "red"}]}, "messages.colour"),
        (tiny.CHATML, {"logit_bias": {"259": 1}}, "logit_bias"),
    ],
    ids=["effort", "no reasoning", "verbosity", "variable", "key of a message", "token"],
)
def test_a_field_that_this_model_would_pass_over_is_refused(template, fields, param):
    with pytest.raises(ApiError) as refusal:
        prompt_of(template, **fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)
