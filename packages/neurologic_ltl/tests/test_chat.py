"""Messages, system prompts and templates, in Python and on the command line."""

import json
import sys
from pathlib import Path

import pytest

from neurologic_ltl import InputError, NeuroLogic, SearchConfig, parse, satisfies
from neurologic_ltl.data.inputs import read_examples
from neurologic_ltl.data.requests import build_request
from steertext_shared.io.formatting import escape_control_characters
from tiny_models import build_tiny_model, build_tiny_tokenizer

CHAT_TEMPLATE = """{% for message in messages %}
{%- if message.content == 'raise' %}{{ raise_exception('roles must alternate') }}{% endif %}
{%- if message.role != 'system' or loop.first %}[{{ message.role }}]{{ message.content }}{% endif %}
{%- endfor %}[assistant]{% if enable_thinking %}<think>{% endif %}"""
SETTINGS = {"beam_size": 2, "max_new_tokens": 6}
GENERATE = "generate --max-new-tokens 6 --constraint fox"


def build_messages(*roles_and_contents):
    pairs = zip(roles_and_contents[::2], roles_and_contents[1::2], strict=True)
    return [{"role": role, "content": content} for role, content in pairs]


CONVERSATION = build_messages("user", "cat", "assistant", "dog", "user", "hen")


@pytest.fixture(scope="module")
def chat_decoder():
    tokenizer = build_tiny_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    return NeuroLogic.from_model(build_tiny_model("gpt2", len(tokenizer)), tokenizer)


@pytest.fixture(autouse=True)
def use_chat_decoder(monkeypatch, chat_decoder):
    monkeypatch.setattr("neurologic_ltl.cli.generate.load_decoder", lambda *_: chat_decoder)


@pytest.mark.parametrize(
    ("prompt", "options", "expected"),
    [
        ("cat", {"system": "a", "template": "{b} {text}!"}, "[system]a[user]{b} cat!"),
        (CONVERSATION, {"template": "b {text}"}, "[user]cat[assistant]dog[user]b hen"),
        (
            build_messages("developer", "a", "user", [{"type": "text", "text": t} for t in "bc"]),
            {},
            "[system]a[user]b\nc",
        ),
        ([{"role": "user", "content": "a", "tool_calls": None}], {}, "[user]a"),
    ],
)
def test_renders_the_prompt(chat_decoder, prompt, options, expected):
    encoded = chat_decoder.encode_request(
        build_request(prompt, parse(""), SearchConfig(), **options)
    )
    assert chat_decoder.vocabulary.decode(encoded.prompt) == f"{expected}[assistant]"


def test_one_message_equals_a_string_and_a_list_is_a_batch(chat_decoder):
    prompts = [CONVERSATION, CONVERSATION[-1:], "hen"]
    results = chat_decoder.generate(prompts, "fox", **SETTINGS)
    assert results[0].text == chat_decoder.generate(CONVERSATION, "fox", **SETTINGS).text
    assert results[0].score != results[1].score
    assert results[1].text == results[2].text
    assert all(satisfies(result.text, "fox") for result in results)


def test_thinking_is_free_and_the_answer_is_constrained(chat_decoder):
    arguments = {"system": "a", "thinking": True, "temperature": 1, "max_new_tokens": 64}
    result = chat_decoder.generate(CONVERSATION, "fox & words() == 1", **arguments)
    assert result.reasoning and satisfies(result.text, "fox & words() == 1")
    pieces = chat_decoder.stream_text(CONVERSATION, "fox & words() == 1", **arguments)
    assert "".join(pieces) == result.text


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (CONVERSATION[0], {}, "must be a list"),
        ([[]], {}, "non-empty list"),
        ([*CONVERSATION, "a"], {}, r"messages\[3\] must be an object"),
        (CONVERSATION[:2], {}, 'last message has the role "assistant"'),
        (build_messages("tool", "a"), {}, "not 'tool'"),
        (build_messages("user", [{"type": "image_url"}]), {}, 'needs "content"'),
        ([{"role": "user", "content": "a", "name": "b"}], {}, "has 'name'"),
        (build_messages("user", "raise"), {}, "template refuses.*roles must alternate"),
        (build_messages("user", "a", "system", "fox"), {}, "omits the system message at index 1"),
        (build_messages("system", "a", "user", "b"), {"system": "c"}, "keep one"),
        (CONVERSATION, {"chat": False}, "leave chat on"),
        ("a", {"template": "{prompt}"}, "once, not 0 times"),
    ],
)
def test_refuses_invalid_input(chat_decoder, prompt, options, message):
    with pytest.raises(InputError, match=message):
        chat_decoder.generate(prompt, **options)


def test_messages_need_a_chat_template(decoder):
    with pytest.raises(InputError, match="no chat template"):
        decoder.generate("cat", system="dog")


def test_rows_may_have_messages(run_command, chat_decoder):
    rows = [{"messages": CONVERSATION}, {"text": "hen"}, {"messages": json.dumps(CONVERSATION)}]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    output = run_command(f"{GENERATE} --beam-size 2 --input rows.jsonl --system oak --json")
    prompts = [CONVERSATION, "hen", CONVERSATION]
    expected = chat_decoder.generate(prompts, "fox", system="oak", **SETTINGS)
    assert [json.loads(line)["score"] for line in output.out.splitlines()] == pytest.approx(
        [result.score for result in expected]
    )
    with pytest.raises(InputError, match="only for generate"):
        read_examples(Path("rows.jsonl"))
    Path("rows.jsonl").write_text(json.dumps(rows[0] | rows[1]))
    assert 'either "text" or "messages"' in run_command(f"{GENERATE} --input rows.jsonl", 2).err


def test_json_lists_the_applied_terms(run_command):
    Path("terms.csv").write_text("source,target\ncat,snow\ndog,oak\n")
    output = run_command(f"{GENERATE} 'a cat' --beam-size 2 --glossary terms.csv --json")
    row = json.loads(output.out)
    (term,) = row["terms"]
    assert (term["source"], term["target"], term["enforced"]) == ("cat", "snow", True)
    assert row["text"][term["start"] : term["end"]].startswith("snow")
    assert satisfies(row["text"], "fox")


def test_the_glossary_has_its_own_encoding(run_command):
    Path("terms.csv").write_text("source,target\ncafé,snow\n", encoding="cp1252")
    Path("rows.txt").write_text("a café\n", encoding="utf-8")
    command = f"{GENERATE} --input rows.txt --beam-size 1 --glossary terms.csv --json"
    assert "--glossary-encoding" in run_command(command, 2).err
    (term,) = json.loads(run_command(f"{command} --glossary-encoding cp1252").out)["terms"]
    assert term["source"] == "café"


@pytest.mark.parametrize("name", ["system", "template", "glossary"])
def test_resuming_needs_the_same_options(run_command, chat_decoder, monkeypatch, name):
    def stream_one_result(requests, stream_fn=chat_decoder.stream, **options):
        yield from stream_fn(requests[:1], **options)
        raise InputError("interrupted")

    def build_arguments(word):
        Path("terms.csv").write_text(f"source,target\ncat,{word}\n")
        value = "terms.csv" if name == "glossary" else f"'{word} {{text}}'"
        return f"{GENERATE} --beam-size 1 --input rows.txt --output out.txt --{name} {value}"

    Path("rows.txt").write_text("dog\nhen\n")
    with monkeypatch.context() as patch:
        patch.setattr(chat_decoder, "stream", stream_one_result)
        run_command(build_arguments("snow"), 2)
    assert f"other settings ({name})" in run_command(build_arguments("oak"), 2).err
    assert "1 finished rows; resuming" in run_command(build_arguments("snow")).err


def test_a_sample_streams_to_a_terminal(run_command, chat_decoder, monkeypatch, capsys):
    outputs = []

    def stream_pieces(request):
        for piece in ("a\x1b[2J", "\nfox"):
            yield piece
            outputs.append(capsys.readouterr().out)

    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True)
    expected = chat_decoder.generate("cat", "fox", temperature=0, max_new_tokens=2).text
    arguments = "generate cat --constraint fox --temperature 0 --max-new-tokens 2"
    assert run_command(arguments).out == escape_control_characters(expected) + "\n"
    assert "contradictory" in run_command(f"{arguments} --constraint '!fox'", 1).err
    monkeypatch.setattr(chat_decoder, "stream_pieces", stream_pieces)
    assert run_command(arguments).out == "\n"
    assert outputs == ["a\\x1b[2J", "\nfox"]
