"""Tool calls through the real `openai` client, under our default template and under one like Qwen's."""

import json

import openai
import pytest
from pretrained import CHATML
from scripted import scripted
from serving import client

from tokenloom.text.config import TokenizerConfig
from tokenloom.text.customize import customize
from tokenloom.text.fit import byte_tokenizer

TAGGED = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}"
    "{% if m.role == 'assistant' and loop.last %}<think>\n\n</think>{{ '\\n\\n' }}{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first }}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% if mood %}{{ mood }}{% endif %}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("weather", "time")]
WEATHER, TIME = '{"name": "weather", "arguments": {"city": "北京 } </tool_call>"}}', '{"name": "time", "arguments": {}}'
QUESTION = [{"role": "user", "content": "Rain?"}]


@pytest.fixture
def api(serve, tmp_path):
    def start(template, reply):
        """The model gives `reply` to the question, and its final answer once it has read a tool's result."""
        tokenizer, end, header = byte_tokenizer(), None, "\n\nAssistant:\n"
        if template:
            (tmp_path / "t.jinja").write_text(template)
            settings = {"chat_template": str(tmp_path / "t.jinja"), "special_tokens": ("<|im_start|>", "<|im_end|>")}
            tokenizer = customize(tokenizer, TokenizerConfig(**settings, parse_special_tokens=True), False)
            end, header = 258, "<|im_end|><|im_start|>assistant\n"
        model = scripted({f"Rain?{header}": reply, f"12 mm{header}": "Yes."}, tokenizer, end)
        return client(serve(model)).chat.completions, lambda: tokenizer.decode(model.model.read[-1])

    return start


def ask(completions, stream=False, **options):
    options = {"model": "toy", "messages": QUESTION, "tools": TOOLS, "temperature": 0} | options
    if not stream:
        return completions.create(**options).choices[0]
    with completions.stream(**options) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def calls(choice):
    made = choice.message.tool_calls or ()
    return [{"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in made]


def tagged(*texts):
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("template", "written"), [(None, WEATHER + TIME), (TAGGED, "\n" + tagged(WEATHER, TIME))])
def test_calls_make_the_round_trip(api, template, written, stream):
    completions, last_read = api(template, "I look." + written)
    choice = ask(completions, stream)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "I look.")
    assert calls(choice) == [json.loads(WEATHER), json.loads(TIME)] and json.dumps(TOOLS) in last_read()
    first, second = choice.message.tool_calls
    assert first.id != second.id
    result = {"role": "tool", "tool_call_id": first.id, "content": "12 mm"}
    final = ask(completions, stream, messages=[*QUESTION, choice.message, result])
    assert (final.finish_reason, final.message.content, calls(final)) == ("stop", "Yes.", [])
    assert "I look." + written in last_read()
    assert calls(ask(completions, stream, parallel_tool_calls=False)) == [json.loads(WEATHER)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (None, 'Use {"a": 1} or {"name": "other", "arguments": {}} or {"name": []}. '),
        (None, '{"name": "time", "arguments": 5}'),
        (TAGGED, "A <tool_call>\n" + WEATHER[:-1]),
        (TAGGED, TIME + " <tool_"),
    ],
)
def test_what_is_no_call_stays_content(api, template, reply, stream):
    choice = ask(api(template, reply)[0], stream)
    assert (choice.finish_reason, choice.message.content, calls(choice)) == ("stop", reply, [])


@pytest.mark.parametrize(("template", "reply"), [(None, TIME), (TAGGED, "<think>\n\n</think>\n\n" + tagged(TIME))])
def test_tool_choice(api, template, reply):
    completions, last_read = api(template, reply)
    assert calls(ask(completions, tool_choice="none")) == [] and "weather" not in last_read()
    named = {"type": "function", "function": {"name": "time"}}
    for wanted, begun in (("required", '{"name":'), (named, '{"name": "time", "arguments":')):
        choice = ask(completions, tool_choice=wanted)
        assert calls(choice) == [json.loads(TIME)] and choice.message.content is None
        for arguments in ({}, {"mood": "<think>\n\n</think>\n\n"}):
            ask(completions, tool_choice=wanted, max_tokens=1, extra_body={"chat_template_kwargs": arguments})
            assert last_read().endswith(
                "ssistant" + ("" if template else ":") + "\n" + reply.partition(begun)[0] + begun
            )
    with pytest.raises(openai.BadRequestError, match="not among the tools"):
        ask(completions, tool_choice={"type": "function", "function": {"name": "other"}})
    with pytest.raises(openai.BadRequestError, match="there are no tools"):
        ask(completions, tool_choice="required", tools=[])


def test_a_template_that_writes_no_calls_refuses_tools(api):
    with pytest.raises(openai.BadRequestError, match="does not write tool calls"):
        ask(api(CHATML, "No.")[0])


def test_template_arguments_reach_the_template_or_a_warning(api):
    completions, last_read = api(TAGGED, "x")
    arguments = {"chat_template_kwargs": {"mood": "calm", "colour": 1}}
    answer = completions.create(model="toy", messages=QUESTION, max_tokens=1, extra_body=arguments)
    assert last_read().endswith("assistant\ncalm") and answer.warnings == [
        "This model's chat template never reads colour."
    ]
