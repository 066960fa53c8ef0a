"""OpenAI's semantics, as the `openai` client sees them."""

import asyncio
import http.client
import json
import re
from pathlib import Path

import openai
import pytest

from neurologic_ltl import NeuroLogic, satisfies
from neurologic_ltl.decoding import reasoning_tags
from neurologic_ltl.integrations.server.config import MAX_BODY_BYTES
from neurologic_ltl.integrations.server.service import _RequestContext
from tiny_models import build_tiny_model

from ..decoding.test_reasoning import PROMPTS, SCRIPT, build_case
from .serving import MESSAGES, MODEL, build_model, start_server

FORMULA = "fox & snow & !cat"
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # by openai: client.completions


@pytest.fixture(scope="module")
def server():
    with start_server(*build_model(), batch_size=4) as server:
        yield server


def post_bytes(server, data, headers=None, path="/v1/completions"):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", path, data, headers or {})
    with connection.getresponse() as response:
        return response.status, json.load(response)


def test_matches_generate_with_the_same_seed(server):
    settings = {"temperature": 0.9, "top_p": 0.9, "seed": 7}
    decoder = NeuroLogic.from_model(*build_model())
    expected = decoder.generate("The cat", FORMULA, max_new_tokens=12, top_k=3, **settings)
    response = server.create_chat(FORMULA, **settings, extra_body={"top_k": 3})
    assert response.choices[0].message.content == expected.text
    assert response.usage.completion_tokens == len(expected.tokens)
    assert response.usage.prompt_tokens == len(
        decoder.language_model.tokenizer.encode("user: The cat\nassistant:")
    )
    expected = decoder.generate("The cat", FORMULA, max_new_tokens=12, chat=False, **settings)
    assert server.create_completion(FORMULA, **settings).choices[0].text == expected.text


def test_stream_has_the_same_choices_and_usage(server):
    response = server.create_chat(FORMULA, n=3, seed=-1)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last_chunk = server.create_chat(FORMULA, n=3, seed=-1, **options)
    assert (last_chunk.choices, last_chunk.usage) == ([], response.usage)
    assert len({choice.message.content for choice in response.choices}) == 3
    for choice in response.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant" and len(parts) > 2
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [p.finish_reason for p in parts if p.finish_reason] == [choice.finish_reason]
        assert satisfies(choice.message.content, FORMULA)


def test_the_clients_stream_helper_accumulates_choices_that_start_in_any_order(server, monkeypatch):
    async def generate_in_reverse(context, index, *arguments):
        await asyncio.sleep(0.1 * (2 - index))
        await generate_choice(context, index, *arguments)

    fields = {"model": MODEL, "messages": MESSAGES, "max_tokens": 3, "n": 3, "seed": 0}
    expected = [choice.message.content for choice in server.create_chat(**fields).choices]
    generate_choice = _RequestContext.generate_choice
    monkeypatch.setattr(_RequestContext, "generate_choice", generate_in_reverse)
    with server.client.chat.completions.stream(**fields) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    messages = [choice.message for choice in choices]
    assert [message.content for message in messages] == expected
    response = server.create_chat("fox", messages=[*MESSAGES, messages[0], *MESSAGES])
    assert satisfies(response.choices[0].message.content, "fox")


def test_completion_stream_has_openais_events(server):
    fields = {"model": MODEL, "prompt": "The cat", "max_tokens": 4, "seed": 0}
    with server.client.completions.with_streaming_response.create(
        **fields, stream=True
    ) as response:
        *events, last_event = filter(None, response.iter_lines())
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert (
        "".join(choice["text"] for choice in choices)
        == server.create_completion(**fields).choices[0].text
    )
    assert (choices[-1]["finish_reason"], last_event) == ("length", "data: [DONE]")


def test_runs_the_manuals_example(server, capsys):
    page = (Path(__file__).parents[4] / "docs/neurologic/serving.md").read_text("utf-8")
    code = re.search(r"```python\n(.*?)```", page, re.S)[1].replace(":8000", f":{server.port}")
    exec(re.sub(r'model=".*"', f"model={MODEL!r}, max_tokens=20", code), {})
    assert satisfies(capsys.readouterr().out, "ceramic & tea & !coffee & sentences() == 1")


def test_unconstrained_text_is_cut_at_max_tokens_and_is_random_without_a_seed(server):
    response = server.create_completion(prompt=["The", "A hen"], n=2, seed=0, max_tokens=None)
    assert [(c.index, c.finish_reason) for c in response.choices] == [
        (index, "length") for index in range(4)
    ]
    assert response.usage.completion_tokens == 4 * 16
    assert len({server.create_completion(temperature=2).choices[0].text for _ in range(2)}) == 2
    response = server.create_chat(max_tokens=None, max_completion_tokens=3, seed=0)
    assert response.usage.completion_tokens == 3


def test_text_ends_before_a_stop_string(server):
    text = server.create_completion(seed=1).choices[0].text
    stop = text[len(text) // 2 :][:4]
    (choice,) = server.create_completion(seed=1, stop=stop).choices
    assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")
    chunks = server.create_chat("fox & snow", seed=1, stop=["e", "t", "\n"], n=3, stream=True)
    texts = ["", "", ""]
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert all(satisfies(text, "fox & snow") and not set(text) & set("et\n") for text in texts)


def test_refuses_a_stop_string_that_the_constraint_needs(server):
    with pytest.raises(openai.BadRequestError, match="contains a stop string"):
        server.create_chat('exact("fox")', stop="fox")
    with pytest.raises(openai.APIError, match="contains a stop string"):
        list(server.create_chat('starts(hen) & exact("fox")', stop="fox", stream=True))


@pytest.mark.parametrize(
    ("fields", "expected_param", "expected_message"),
    [
        ({"constraint": "fox &"}, "constraint", "column 6"),
        ({"constraint": "oak & !oak", "stream": True}, "constraint", "contradictory"),
        ({"constraint": "words() >= 50"}, "constraint", "raise max_tokens"),
        ({"constraint": 5}, "constraint", "expected a list"),
        ({"constraint": "a & " * 3000 + "b"}, "constraint", "10000 characters"),
        ({"constraint": f"a | count({'x' * 30}) == 1000"}, "constraint", "too complex"),
        ({"temperature": 3}, "temperature", "less than or equal to 2"),
        ({"n": "2"}, "n", "integer"),
        ({"n": 5}, "n", "batch size is 4"),
        ({"stop": [""]}, "stop.0", "at least 1"),
        ({"stop": list("abcde")}, "stop", "at most 4"),
        ({"max_completion_tokens": 5}, "max_tokens", "differ"),
        ({"max_tokens": 2000}, None, "context window is 1024"),
        ({"messages": [{"role": "tool", "content": "a"}]}, None, r"messages\[0\]"),
        ({"logprobs": True}, "logprobs", "set it to false"),
        ({"presence_penalty": 0.5}, "presence_penalty", "does not support"),
        ({"response_format": {"type": "json_object"}}, "response_format", "does not support"),
        ({"extra_body": {"constraints": "fox"}}, "constraints", "does not support"),
    ],
)
def test_refuses_a_bad_request(server, fields, expected_param, expected_message):
    with pytest.raises(openai.BadRequestError, match=expected_message) as error_info:
        server.create_chat(**fields)
    assert error_info.value.param == expected_param
    assert error_info.value.type == "invalid_request_error"


def test_accepts_neutral_values_and_the_authors_clauses(server):
    fields = {"presence_penalty": 0.0, "logit_bias": {}, "logprobs": False, "tools": None}
    response = server.create_chat([["fox", "hen"]], user="sam", stop=None, max_tokens=4, **fields)
    assert satisfies(response.choices[0].message.content, "fox | hen")
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        server.create_completion(logprobs=0)


def test_lists_the_model_and_refuses_another(server):
    assert [model.id for model in server.client.models.list()] == [MODEL]
    assert server.client.models.retrieve(MODEL).id == MODEL
    with pytest.raises(openai.NotFoundError, match=MODEL) as error_info:
        server.create_chat(model="gpt-4o")
    assert error_info.value.code == "model_not_found"


VALID_BODY = json.dumps({"model": MODEL, "prompt": "The", "max_tokens": 1})


@pytest.mark.parametrize(
    ("arguments", "expected_status"),
    [
        ({"data": "{"}, 400),
        ({"data": "[]"}, 400),
        ({"data": b"\xff"}, 400),
        ({"data": "[" * 10_000}, 400),
        ({"data": VALID_BODY.replace("The", r"\ud800")}, 400),
        ({"data": " " * (MAX_BODY_BYTES + 1)}, 413),
        ({"data": iter([b" " * MAX_BODY_BYTES, b" "])}, 413),
        ({"data": VALID_BODY, "path": "/v1/embeddings"}, 404),
        ({"data": VALID_BODY, "path": "/v1/models"}, 405),
        ({"data": VALID_BODY, "headers": {"Host": "example.com"}}, 403),
        ({"data": VALID_BODY, "headers": {"Host": "localhost.example.com:80"}}, 403),
        ({"data": VALID_BODY, "headers": {"Origin": "https://example.com"}}, 403),
        ({"data": VALID_BODY, "headers": {"Origin": "null"}}, 403),
    ],
)
def test_every_error_has_openais_shape(server, arguments, expected_status):
    status, body = post_bytes(server, **arguments)
    assert status == expected_status
    assert body["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("host", ["localhost:8000", "[::1]:8000", "127.0.0.1"])
def test_accepts_a_loopback_host_header(server, host):
    assert post_bytes(server, VALID_BODY, {"Host": host})[0] == 200


def test_requires_the_api_key():
    with start_server(*build_model(), api_key="secret") as server:
        assert server.client.models.list().data
        for key in ("wrong", "secre", "secrets"):
            with pytest.raises(openai.AuthenticationError, match="API key"):
                server.client.with_options(api_key=key).models.list()
        assert post_bytes(server, VALID_BODY)[0] == 401
        assert post_bytes(server, VALID_BODY, {"Authorization": "Bearer é"})[0] == 401
        headers = {"Authorization": "Bearer secret", "Host": "example.com"}
        assert post_bytes(server, VALID_BODY, headers)[0] == 200


@pytest.mark.parametrize(
    ("tag_kind", "generation_prompt", "script"),
    [("special", "", f"<think>{SCRIPT}"), ("ordinary", "<think>\n", SCRIPT)],
)
def test_constrains_only_the_answer_after_reasoning(
    monkeypatch, tag_kind, generation_prompt, script
):
    monkeypatch.setattr(reasoning_tags, "DEFAULT_TOKEN_BUDGET", 8)
    model, tokenizer = build_case(tag_kind, generation_prompt, script)
    formula = "snow & !cat & words() <= 4"
    with start_server(model, tokenizer) as server:
        for max_tokens in (44, 14):  # the second budget ends the reasoning early
            messages = [{"role": "user", "content": PROMPTS[0]}]
            settings = {"temperature": 0.7, "seed": 0}
            response = server.create_chat(
                formula, messages=messages, max_tokens=max_tokens, **settings
            )
            expected = NeuroLogic.from_model(model, tokenizer).generate(
                PROMPTS[0], formula, max_new_tokens=max_tokens, **settings
            )
            message = response.choices[0].message
            assert message.content == expected.text
            assert getattr(message, "reasoning_content", "").strip() == expected.reasoning
            assert (expected.reasoning == "the cat sat") == (max_tokens == 44)
            assert response.usage.completion_tokens == len(expected.tokens) <= max_tokens
            assert response.usage.completion_tokens_details.reasoning_tokens > 0


def test_reports_a_port_in_use(run_command, server):
    assert "--port" in run_command(f"serve --port {server.port}", 2).err


def test_refuses_an_encoder_decoder_at_start(run_command, tokenizer, tmp_path):
    build_tiny_model("t5", len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert "type t5" in run_command(f"serve --model {tmp_path} --port 0", 2).err
