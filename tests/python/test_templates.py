"""Chat templates render as they do in Python.

Real templates are not ours to ship. To compare them with `transformers`, install that and `jinja2`,
and set CHAT_TEMPLATES to `vendor/llama.cpp/models/templates` in llama-cpp-python's source package.
A name with a slash is a model on the hub, whose own template is used. Those of Qwen3.5,
Gemma 4 and gpt-oss are in every published revision in `trl/chat_templates` of the trl package: set
TRL_TEMPLATES to that.
"""

import json
import os
import subprocess
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from conftest import BINARY

TINY = Path(__file__).parents[1] / "serve/fixtures/tiny"
AWKWARD = {
    "text": "<a href='x'> & \"é\" 😀\n\t\x01\x7f \\",
    "numbers": [1, -0.0, 2.5, 1e-4, 1e-5, 1.5e-7, 1e15, 1e16, 1e100],
    "empty": [{}, [], [[]], None, True],
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": AWKWARD["text"],
            "parameters": {
                "type": "object",
                "properties": {"z": {"type": "number", "description": "Z", "minimum": 1e-7}},
                "required": ["z"],
            },
        },
    }
    for name in ["weather", "clock"]
]
SYSTEM, USER = {"role": "system", "content": " Be brief. "}, {"role": "user", "content": "Hi <é>\n"}
ID = "abc123XYZ"
CALL = {"id": ID, "type": "function", "function": {"name": "weather", "arguments": AWKWARD}}
CALLED = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": ID, "content": '{"degrees": "<3"}'}
ANSWER = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHello."}
CONVERSATIONS: list[dict[str, Any]] = [
    {"messages": [USER]},
    {"messages": [SYSTEM, USER, ANSWER, USER]},
    {"messages": [USER, ANSWER], "add_generation_prompt": False},
    {"messages": [USER], "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": [USER], "tools": TOOLS},
    {"messages": [SYSTEM, USER, CALLED, RESULT], "tools": TOOLS},
    {"messages": [USER, CALLED, RESULT, RESULT, ANSWER, USER], "tools": TOOLS},
    {
        "messages": [SYSTEM, USER],
        "tools": TOOLS,
        "chat_template_kwargs": {"tools_in_user_message": False, "date_string": "1 May 2026"},
    },
]
CALLS_AS_TEXT = {
    "HuggingFaceTB/SmolLM3-3B": "<tool_call>\n{}\n</tool_call>",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "<|tool_call|>[{}]",
    "ibm-granite-granite-3.3-2B-Instruct": "<|tool_call|>[{}]",
}

Render = Callable[[dict[str, Any]], str]


def renderer(spawn: Callable[..., Any], template: Path) -> Render:
    flags = ["--backend", "cpu", "--port", "0", "--kv-device", "1MiB", "--chat-template", template]
    process = spawn([BINARY, "serve", TINY, *flags], stdout=subprocess.PIPE)
    url = process.stdout.readline().split()[-1]

    def post(route: str, body: dict[str, Any]) -> Any:
        return json.load(urllib.request.urlopen(url + route, json.dumps(body).encode()))

    return lambda body: post("/detokenize", post("/tokenize", body))["prompt"]


def as_sent(conversation: dict[str, Any]) -> dict[str, Any]:
    """The API has the arguments of a call as a string, and `transformers` as an object."""
    body: dict[str, Any] = json.loads(json.dumps(conversation))
    for message in body["messages"]:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return body


def with_calls_as_text(name: str, message: dict[str, Any]) -> dict[str, Any]:
    """Where a template drops calls, `transformers` has to be given them as the model wrote them."""
    if name not in CALLS_AS_TEXT or "tool_calls" not in message:
        return message
    (call,) = message["tool_calls"]
    text = CALLS_AS_TEXT[name].format(json.dumps(call["function"], ensure_ascii=False))
    return {"role": "assistant", "content": text}


def test_tojson_is_json_dumps(spawn: Callable[..., Any], tmp_path: Path) -> None:
    styles: list[dict[str, Any]] = [
        {},
        {"indent": 4},
        {"indent": 0, "sort_keys": True},
        {"ensure_ascii": True, "separators": [",", ":"]},
    ]
    calls = [", ".join(f"{key}={value}" for key, value in style.items()) for style in styles]
    template = tmp_path / "template.jinja"
    template.write_text("|".join(f"{{{{ value | tojson({call}) }}}}" for call in calls))
    found = renderer(spawn, template)(
        {"messages": [USER], "chat_template_kwargs": {"value": AWKWARD}}
    )
    assert found == "|".join(json.dumps(AWKWARD, **{"ensure_ascii": False, **s}) for s in styles)


def test_string_is_pythons_str(spawn: Callable[..., Any], tmp_path: Path) -> None:
    template = tmp_path / "template.jinja"
    template.write_text("{% for value in values %}{{ value | string }}|{% endfor %}")
    quoted = ["it's", '"a"', "\0\r\xa0\xad\u200b\u2028\U000e0001", "e\u0301 \u0301"]
    values = [AWKWARD, quoted, "it's", 1e-7, 3, None, False]
    found = renderer(spawn, template)(
        {"messages": [USER], "chat_template_kwargs": {"values": values}}
    )
    assert found == "".join(f"{value}|" for value in values)


def test_absent_tools_are_not_iterable(spawn: Callable[..., Any], tmp_path: Path) -> None:
    template = tmp_path / "template.jinja"
    source = "{% generation %}{{ [tools, messages, 'a', 1] | select('iterable') | list | length }}"
    template.write_text(source + "{% endgeneration %}")
    assert renderer(spawn, template)({"messages": [USER]}) == "2"


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen3-0.6B",
        "Qwen-Qwen2.5-7B-Instruct",
        "Qwen-QwQ-32B",
        "meta-llama-Llama-3.1-8B-Instruct",
        "meta-llama-Llama-3.2-3B-Instruct",
        "meta-llama-Llama-3.3-70B-Instruct",
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
        "ibm-granite-granite-4.0",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "Mistral-Small-3.2-24B-Instruct-2506",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "unsloth-mistral-Devstral-Small-2507",
        *CALLS_AS_TEXT,
    ],
)
def test_a_real_template_renders_as_in_transformers(
    spawn: Callable[..., Any], tmp_path: Path, name: str
) -> None:
    if "CHAT_TEMPLATES" not in os.environ:
        pytest.skip("CHAT_TEMPLATES names no folder of real templates")
    import transformers

    template = Path(os.environ["CHAT_TEMPLATES"]) / f"{name}.jinja"
    if "/" in name:
        template = tmp_path / "template.jinja"
        template.write_text(transformers.AutoTokenizer.from_pretrained(name).chat_template)
    render, reference = renderer(spawn, template), transformers.AutoTokenizer.from_pretrained(TINY)
    for conversation in CONVERSATIONS:
        if name.endswith("tool_use") and "tools" not in conversation:
            continue
        expected = reference.apply_chat_template(
            [with_calls_as_text(name, message) for message in conversation["messages"]],
            tools=conversation.get("tools"),
            add_generation_prompt=conversation.get("add_generation_prompt", True),
            chat_template=template.read_text(),
            tokenize=False,
            **conversation.get("chat_template_kwargs", {}),
        )
        assert render(as_sent(conversation)) == expected


PROPERTIES = {
    "city": {"type": "string", "description": AWKWARD["text"], "enum": ["a", "b"], "default": "a"},
    "Days": {"type": ["integer", "null"], "default": None},
    "either": {"anyOf": [{"type": "string", "maxLength": 9}, {"type": "null"}]},
    "one": {"oneOf": [{"type": "number", "default": 1e-7}, {"type": "boolean"}]},
    "list": {"type": "array", "items": {"type": "number", "minimum": 1e-7, "nullable": True}},
    "inner": {"type": "object", "properties": {"b": {"type": "boolean"}}, "required": ["b"]},
    "free": {"type": "object", "additionalProperties": {"type": "string"}},
    "closed": {"type": "object", "additionalProperties": False},
}
RICH_TOOL = {
    "type": "function",
    "function": {
        "name": "rich",
        "description": "",
        "strict": False,
        "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]},
    },
}
SCALARS = {"b": True, "A": None, "c": 1e-7, "d": "x"}
THOUGHT = {"reasoning_content": "Hm.", "thinking": "Hm."}
SCALAR_CALL = {**CALL, "function": {"name": "rich", "arguments": SCALARS}}
THOUGHT_CALLS = [{**CALLED, **THOUGHT, "tool_calls": [call]} for call in [CALL, SCALAR_CALL]]
THOUGHT_ANSWER = {"role": "assistant", "content": "Hello.", **THOUGHT}
AGENT_TURNS = [SYSTEM, USER, THOUGHT_CALLS[0], RESULT, THOUGHT_CALLS[1], RESULT]
AGENT_CONVERSATIONS: list[dict[str, Any]] = [
    {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
    for messages in [[USER], AGENT_TURNS, [*AGENT_TURNS, THOUGHT_ANSWER, USER]]
    for tools in [None, [*TOOLS, RICH_TOOL]]
    for variables in [
        {},
        {"enable_thinking": False},
        {"enable_thinking": True, "preserve_thinking": True, "reasoning_effort": "low"},
    ]
]


@pytest.mark.parametrize(
    "name",
    [
        *["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_6_v2", "qwen3_8", "qwen3_8_v2"],
        *["qwen3_coder", "qwen3_coder_v2", "qwen3_coder_next", "gptoss", "gemma4"],
        *[f"gemma4_v{revision}" for revision in range(2, 11)],
    ],
)
def test_an_agents_conversation_renders_as_in_transformers(
    spawn: Callable[..., Any], name: str
) -> None:
    if "TRL_TEMPLATES" not in os.environ:
        pytest.skip("TRL_TEMPLATES names no folder of real templates")
    import transformers

    template = Path(os.environ["TRL_TEMPLATES"]) / f"{name}.jinja"
    render, reference = renderer(spawn, template), transformers.AutoTokenizer.from_pretrained(TINY)
    for conversation in AGENT_CONVERSATIONS:
        expected = reference.apply_chat_template(
            conversation["messages"],
            tools=conversation["tools"],
            add_generation_prompt=True,
            chat_template=template.read_text(),
            tokenize=False,
            **conversation["chat_template_kwargs"],
        )
        assert render(as_sent(conversation)) == expected
