"""What beam search and sampling write, given a scripted next-token distribution."""

import pytest
import torch

from neurologic_ltl import NeuroLogic, satisfies
from tiny_models import build_tiny_model

from ..small_vocabularies import ALL_BYTES, build_tokenizer

WORDS = [" we", " had", " cake", " pie", " tin", " e", " E", "Bay", ".", " see", " you", " soon"]
SENTENCE = {"we": " had", "had": " cake", "cake": ".", ".": "</s>"}
MODES = [{"beam_size": 4}, {"temperature": 0.7}]


@pytest.fixture(params=MODES, ids=["beam", "sampling"])
def generate(request):
    """Return a function that generates after " we", with a model that sees only the last token.

    `transitions` maps a token, without its space, to the likeliest next one or to their logits.
    Other words have the logit -8, and bytes -16.
    """
    tokenizer = build_tokenizer([*(word.encode() for word in WORDS), *ALL_BYTES])
    size = len(tokenizer)
    ids = {tokenizer.decode([token]): token for token in reversed(range(size))}

    def generate_text(transitions, constraint, **settings):
        logits = torch.full((size, size), -16.0)
        logits[:, [ids[word] for word in WORDS]] = -8
        logits[:, ids[" we"]] = -4
        for source, targets in transitions.items():
            row = ids[f" {source}" if f" {source}" in WORDS else source]
            for target, logit in ({targets: 0} if isinstance(targets, str) else targets).items():
                logits[row, ids[target]] = logit
        decoder = NeuroLogic.from_model(build_bigram_model(logits), tokenizer)
        settings = {"max_new_tokens": 20, "no_repeat_ngram_size": 0} | request.param | settings
        return decoder.generate(" we", constraint, **settings)

    return generate_text


def build_bigram_model(logits):
    """`logits` is [last token, next token]. The embeddings are one-hot, and the layers add 0."""
    size = len(logits)
    width = size + -size % 4
    model = build_tiny_model("llama", size, hidden_size=width, tie_word_embeddings=False)
    model.requires_grad_(False)
    for parameter in model.model.layers.parameters():
        parameter.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(size, width))
    model.lm_head.weight.copy_(logits.T @ torch.eye(size, width) / width**0.5)
    return model


def test_an_abandoned_start_of_a_phrase_is_not_repeated(generate):
    """The model prefers "pie" to "tin" after "pie", by more than the bonus for a phrase."""
    transitions = SENTENCE | {"pie": {".": 0, " pie": -2, " tin": -14}, "tin": "."}
    text = generate(transitions, '"pie tin"').text
    assert "pie tin" in text
    assert text.count("pie") <= 2


def test_a_phrase_with_a_capital_is_written_as_typed(generate):
    transitions = {"we": ".", ".": {" E": 0, " e": -6}, "E": {" had": 0, "Bay": -3}, "e": "Bay"}
    assert "eBay" in generate(transitions | {"Bay": "</s>"}, '"eBay"').text


def test_a_phrase_without_a_word_is_written(generate):
    assert "🎂" in generate(SENTENCE, '"🎂"').text


def test_an_ending_of_several_words_replaces_the_end_token(generate):
    transitions = SENTENCE | {"soon": {" we": 0, "</s>": -3}}
    result = generate(transitions, 'ends("see you soon")', length_penalty=0)
    assert satisfies(result.text, 'ends("see you soon") & count(see) == 1')
    assert (result.stop_reason, result.forced) == ("end", False)


@pytest.mark.parametrize(("constraint", "expected"), [("cake", False), ("cake & tin", True)])
def test_a_text_that_continues_past_the_models_end_is_flagged(generate, constraint, expected):
    transitions = {source: {target: 0, " tin": -60} for source, target in SENTENCE.items()}
    transitions |= {".": {"</s>": 0, " tin": -2}, "tin": {"</s>": 0}}
    result = generate(transitions, constraint, length_penalty=0)
    assert (result.text, result.extended) == (" had cake." + " tin" * expected, expected)


def test_a_ban_string_is_not_assembled_from_several_tokens(generate):
    transitions = {"we": ":", ":": "/", "/": {"/": 0, "</s>": -3}}
    settings = {"max_new_tokens": 5, "min_new_tokens": 3, "steering": False}
    assert generate(transitions, "!tin", **settings).text.startswith("://")
    assert "://" not in generate(transitions, "", ban="://", **settings).text


def test_a_limit_does_not_repeat_the_full_stop_after_a_single_letter(generate):
    """A full stop after "E" ends no sentence, since it could follow an initial."""
    text = generate({"we": " E", "E": ".", ".": {"</s>": -1, " we": 0}}, "words() == 1").text
    assert text == " E."


def test_a_limit_adds_no_full_stop_if_the_model_ends_unaided(generate):
    assert generate({"we": " pie", "pie": "</s>"}, "words() == 1").text == " pie"


def test_a_plan_avoids_a_ban_string_if_it_can(generate):
    text = generate(SENTENCE, "pie | tin", ban="pie", steering=False, max_new_tokens=3).text
    assert "tin" in text


@pytest.mark.parametrize("generate", [{"temperature": 0}], indirect=True)
@pytest.mark.parametrize(("steering", "expected"), [(True, " had cake."), (False, " had" * 20)])
def test_steering_keeps_a_sample_from_repeating_a_word(generate, steering, expected):
    transitions = SENTENCE | {"had": {" had": 0, " cake": -2}}
    assert generate(transitions, "!pie", steering=steering).text == expected


def test_a_longer_form_of_a_phrase_is_not_penalized(generate):
    transitions = {"we": " e", "e": {"Bay": 0, ".": -2}, "Bay": ".", ".": "</s>"}
    assert generate(transitions, "e | eBay", pace=8).text == " eBay."


@pytest.mark.download
@pytest.mark.parametrize("settings", MODES, ids=["beam", "sampling"])
def test_a_term_is_in_the_translated_sentence_or_the_result_is_extended(settings):
    decoder = NeuroLogic.from_pretrained("google-t5/t5-small", device="cpu")
    prompt = "translate English to German: He signed the contract yesterday."
    result = decoder.generate(prompt, "Abkommen", **settings)
    assert result.extended or len(result.text.split()) <= 7
