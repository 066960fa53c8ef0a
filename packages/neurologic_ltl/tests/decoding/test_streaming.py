import pytest

from neurologic_ltl import NeuroLogic, satisfies
from tiny_models import build_tiny_model


@pytest.fixture(scope="module", params=["gpt2", "bart"])
def decoder(request, tokenizer):
    model = build_tiny_model(request.param, len(tokenizer))
    model.generation_config.forced_bos_token_id = 1
    return NeuroLogic.from_model(model, tokenizer)


@pytest.mark.parametrize(
    ("formula", "settings"),
    [
        ('"🎂" & naïve & 学校', {}),
        ("fox", {"stop": ["e", "at "]}),
        ("", {"stop": ["a"], "min_new_tokens": 3}),
        ('substring(" fox") & starts(fox)', {}),
        ("starts(fox)", {}),
    ],
)
def test_pieces_join_to_the_generated_text(decoder, formula, settings):
    for seed in range(2):
        arguments = {"temperature": 1.5, "seed": seed, "max_new_tokens": 20, **settings}
        pieces = list(decoder.stream_text("The cat", formula, **arguments))
        text = decoder.generate("The cat", formula, **arguments).text
        assert "".join(pieces) == text and all(pieces)
        assert satisfies(text, formula) and "\ufffd" not in text
