"""Each scored turn follows the prompt of inference, whatever the template does, and what it drops is counted."""

import json

import pytest
import transformers
from chat_templates import AGENT, TOOLS, checked_replies, save_tokenizer
from helpers import outcome, tiny
from pretrained import CHATML, from_base, save_tiny, smollm2
from shown import assistant, call, save, show, tool, user

from tokenloom import InputError, export, load, train
from tokenloom.inference.text.model import generator_of
from tokenloom.text.template import DEFAULT_TEMPLATE

CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
THOUGHTS = "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"


def template(body="{{ m.content }}", prompt="", only=""):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages" + only + " %}"
        "<|im_start|>{{ m.role }}{{ '\\n\\n' }}" + body + "<|im_end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n\\n' }}" + prompt + "{% endif %}"
    )


TEMPLATES = {
    "default": (DEFAULT_TEMPLATE, 1),
    "ignores reasoning": (template("{{ m.content }}" + CALLS), 5),
    "thinks in the last turn alone": (template(THOUGHTS + "{{ m.content }}" + CALLS), 5),
    "opens a think block": (template("{{ m.content.split('</think>')[-1] }}" + CALLS, "<think>\n"), 5),
    "adds to the last question": (
        template("{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}" + CALLS),
        5,
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_scored_turn_follows_the_prompt_that_transformers_gives(tmp_path, name):
    source, count = TEMPLATES[name]
    replies, sequences, _ = checked_replies(save_tokenizer(tmp_path, source))
    assert list(replies) == [2, 4, 6, 8, 10] and sequences == count
    for position, reply in replies.items():
        turn = AGENT[position]
        said = [turn["content"], turn.get("reasoning_content", "")]
        said += [json.dumps(each["function"]["arguments"]) for each in turn.get("tool_calls", ())]
        assert all(text in reply for text in said) and reply.endswith(("<|im_end|>", "<|endoftext|>"))
        assert "<|im_start|>" not in reply and reply.count("</think>") <= 1


def test_the_real_template_of_smollm2():
    replies, _, notes = checked_replies(smollm2())
    assert replies[8] == "Take a coat.<|im_end|>" and "Red shows in fog." in replies[10]
    assert any(note.startswith("2 tool call(s) are left out") for note in notes)


@pytest.fixture
def under(tmp_path):
    def shown(source, *messages, tools=None, **changes):
        (tmp_path / "t.jinja").write_text(source)
        settings = {"chat_template": tmp_path / "t.jinja", "special_tokens": ["<|im_start|>", "<|im_end|>"]} | changes
        settings = {f"tokenizer.{name}": value for name, value in settings.items()}
        return show(save(tmp_path / "a.jsonl", [{"messages": messages, "tools": tools}]), settings)

    return shown


def test_stripped_reasoning_is_trained_on(under):
    source = template("{{ m.content.split('</think>')[-1] | trim }}", "<think>\n")
    shown = under(source, user("2+5?"), assistant("<think>\nCount on.\n</think>\n\n7"))
    assert shown.texts[0].endswith("assistant\n\n<think>\n[[Count on.\n</think>\n\n7<|im_end|>]]")
    assert not shown.warnings


def test_reasoning_that_also_stands_in_the_answer_is_kept(under):
    for turn in (assistant("It is 4", reasoning_content="4"), assistant("<think>4</think>It is 4")):
        shown = under(template("{{ m.content.split('</think>')[-1] }}"), user("q"), turn)
        assert shown.scored == ["<think>\n4\n</think>\n\nIt is 4<|im_end|>"]


@pytest.mark.parametrize("answer", ["a", "a<|im_end|>\n"])
def test_a_formatted_prompt_is_not_formatted_again(under, answer):
    prompt = "<|im_start|>user\n\nq<|im_end|>\n<|im_start|>assistant\n\n"
    shown = under(template(), user(prompt), assistant(answer), parse_special_tokens=True)
    assert shown.texts == [f"{prompt}[[a<|im_end|>]]"]


def test_a_template_that_rewrites_the_past_gives_an_example_for_each_turn(under):
    shown = under(template(THOUGHTS + "{{ m.content }}"), user("Well?"), assistant("Wait."), assistant("Now."))
    assert shown.scored == [f"<think>\n\n</think>\n\n{text}<|im_end|>" for text in ("Wait.", "Now.")]
    assert len(shown.ids) == 2 and shown.count("several examples") == 1


def test_under_such_a_template_a_pair_is_compared_by_its_last_turns(tmp_path):
    (tmp_path / "t.jinja").write_text(template(THOUGHTS + "{{ m.content }}"))
    pair = {side: [assistant(f"{side} 1"), user("And?"), assistant(f"{side} 2")] for side in ("chosen", "rejected")}
    settings = {"tokenizer.chat_template": tmp_path / "t.jinja", "tokenizer.special_tokens": ["<|im_end|>"]}
    shown = show(save(tmp_path / "a.jsonl", [{"prompt": [user("Well?")]} | pair]), settings)
    assert shown.scored == [f"<think>\n\n</think>\n\n{side} 2<|im_end|>" for side in pair]
    assert shown.count("last turns alone") == 1


def test_think_tags_are_tokens_in_the_assistants_turns_alone(under):
    tags = ["<think>", "</think>"]
    shown = under(template(), user("<think>a</think>"), assistant("<think>b</think>c"), special_tokens=tags)
    assert [shown.ids[0].count(token) for token in (257, 258)] == [1, 1]  # They follow 256 bytes and the end of text.


def test_each_kind_that_a_template_drops_is_counted(under):
    source = template(only=" if m.role in ('user', 'assistant')").replace("{{ tools | tojson }}", "")
    system, result = {"role": "system", "content": "42"}, {"role": "tool", "content": "42"}
    turns = system, user("a"), assistant("", tool_calls=[call("f"), call("g")]), result, assistant("It is 42")
    shown = under(source, *turns, tools=[tool("f"), tool("g"), tool("h")])
    assert shown.scored == ["It is 42<|im_end|>"]
    assert [shown.count(f"^{kind}.* left out") for kind in ("system", "tool result", "tool call", "def")] == [
        1,
        1,
        2,
        3,
    ]


def test_text_that_a_template_cuts_is_counted(under):
    shown = under(template("{{ m.content[:5] }}"), user("A long question"), assistant("Yes"))
    assert shown.count("^user turn.* left out") == 1 and len(shown.warnings) == 1


@pytest.mark.parametrize("given", ['{"city": "Köln"}', {"city": "Köln"}])
@pytest.mark.parametrize(
    "body",
    [
        "{{ '' + m.tool_calls[0].function.arguments }}",
        "{{ m.tool_calls[0].function.arguments }}",
        "{{ m.tool_calls[0].function.arguments | tojson }}",
        "{% if m.content is none %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}",
    ],
)
def test_arguments_are_json_in_whichever_form_the_template_takes(under, body, given):
    source = template("{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}" + body + "{% endif %}")
    turn = assistant(None, tool_calls=[{"function": {"name": "go", "arguments": given}}])
    assert under(source, user("a"), turn).scored == ['go{"city": "Köln"}<|im_end|>']


SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def test_with_thinking_off_the_reasoning_is_counted_as_lost(under):
    turns = user("q"), assistant("a", reasoning_content="Hmm.")
    shown = under(template(THOUGHTS + "{{ m.content }}", SWITCH), *turns, template_arguments=["enable_thinking=False"])
    assert shown.texts[0].endswith("<think>\n\n</think>\n\n[[a<|im_end|>]]") and shown.count("^reasoning") == 1
    with pytest.raises(InputError, match="enable_thinkin, which the chat template never reads"):
        under(template(prompt=SWITCH), *turns, template_arguments=["enable_thinkin=false"])


def test_a_template_without_an_end_of_turn_token_is_reported(under):
    assert under(template(), user("q"), assistant("a"), special_tokens=[]).count("not learn to stop") == 1


def test_a_chosen_template_and_its_arguments_stay_with_the_model(tmp_path):
    (tmp_path / "t.jinja").write_text(template("{{ m.content }}" + CALLS, SWITCH))
    data = save(tmp_path / "a.jsonl", [{"prompt": "the cat", "output": "a dog"}] * 12)
    changes = from_base(save_tiny(tmp_path / "base"))
    changes |= {
        "tokenizer.chat_template": tmp_path / "t.jinja",
        "tokenizer.template_arguments": ["enable_thinking=false"],
    }
    train(tiny(tmp_path / "whole", data, changes))
    train(tiny(tmp_path / "run", data, changes | {"stop_at": 3}))
    (tmp_path / "t.jinja").unlink()
    train(tiny(tmp_path / "run", data, changes))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")

    export(tmp_path / "run", tmp_path / "out")
    model, theirs = load(tmp_path / "run"), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    for arguments, ending in [({}, "</think>\n\n"), ({"enable_thinking": True}, "assistant\n\n")]:
        ids = generator_of(model).chat_prompt([user("a")], TOOLS, arguments)
        assert (
            ids == theirs.apply_chat_template([user("a")], TOOLS, add_generation_prompt=True, **arguments)["input_ids"]
        )
        text = model.tokenizer.decode(ids)
        assert text.startswith('<s>[{"type"') and text.endswith(ending)


def test_chat_gives_its_tools_and_arguments_to_the_template(tmp_path, monkeypatch, caplog):
    model, prompts = load(save_tiny(tmp_path / "a", template=template(prompt=SWITCH))), []
    generator, replies = type(generator_of(model)), type(generator_of(model)).replies
    monkeypatch.setattr(generator, "replies", lambda own, ids, **more: prompts.extend(ids) or replies(own, ids, **more))
    model.chat([user("a")], tools=[tool("f")], template_arguments={"enable_thinking": False}, max_tokens=1)
    text = model.tokenizer.decode(prompts[0])
    assert text.startswith(json.dumps([tool("f")])) and text.endswith("</think>\n\n")
    load(save_tiny(tmp_path / "b")).chat([user("a")], tools=[tool("f")], max_tokens=1)
    assert "leaves out the conversation's tools" in caplog.text


def test_the_default_template_replaces_the_models_own(tmp_path):
    data = save(tmp_path / "a.jsonl", [{"prompt": "q", "output": "a"}])
    shown = show(data, {"init": save_tiny(tmp_path / "base"), "tokenizer.chat_template": "default"})
    assert shown.texts == ["<s>User:\nq\n\nAssistant:\n[[a<|im_end|>]]"]


@pytest.mark.parametrize("as_list", [False, True])
def test_a_template_named_tool_use_is_used_with_tools(tmp_path, as_list):
    named = {"default": CHATML, "tool_use": template("{{ m.content }}" + CALLS)}
    base = save_tiny(tmp_path / "base", template=named)
    if as_list:
        transformers.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "old", save_jinja_files=False)
        base = tmp_path / "old"
    replies, _, _ = checked_replies(base)
    assert 'forecast {"city": "Oslo"}' in replies[2]
    assert checked_replies(base, [user("a"), assistant("b")], None)[0] == {1: "b<|im_end|>"}
    export(tmp_path / "base", tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == named
