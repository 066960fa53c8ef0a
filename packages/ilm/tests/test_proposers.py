"""Stock models of each kind, with random weights: only the search can satisfy a blank."""

import random
import re
from functools import cache

import pytest
import torch
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    BertTokenizer,
    SuppressTokensLogitsProcessor,
)

from ilm import Blank, Infiller, InputError, evaluate
from ilm.config import AUTO_MODELS, STARTER
from ilm.decoding.context import BlankQuery
from ilm.decoding.proposers.denoising import WORD_BONUS
from ilm.mask.template import parse_template
from ilm.mask.units import count_words
from steertext_shared.decoding.processors import Processors
from tiny_models import build_tiny_model, build_tiny_tokenizer

CHAT_TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}Reply:"
MODEL_TYPES = {
    "masked": "roberta",
    "bart": "bart",
    "t5": "t5",
    "fim": "gpt2",
    "instruction": "llama",
}
CONTEXT_PIECES = [
    "The cat",
    " ",
    "\n",
    "“so”",
    "😀",
    "北京",
    "</s>",
    "<mask>",
    "<fim_middle>",
    ", and",
]


def save_stock_model(directory, kind, tokenizer):
    model = build_tiny_model(MODEL_TYPES.get(kind, kind), len(tokenizer))
    if kind in ("masked", "bert"):
        weights = model.state_dict()
        model = AutoModelForMaskedLM.from_config(model.config)
        model.load_state_dict(weights)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def get_stock_directory(tmp_path_factory):
    @cache
    def create_directory(kind):
        tokenizer = build_tiny_tokenizer()
        if kind in ("masked", "bart"):
            tokenizer.add_special_tokens({"mask_token": "<mask>"})
        elif kind == "t5":
            tokenizer.add_tokens([f"<extra_id_{index}>" for index in range(3)])
        elif kind == "fim":
            tokenizer.add_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
        elif kind == "instruction":
            tokenizer.chat_template = CHAT_TEMPLATE
        return save_stock_model(tmp_path_factory.mktemp(kind), kind, tokenizer)

    return create_directory


@pytest.fixture(scope="module")
def load_stock(get_stock_directory):
    return cache(lambda kind: Infiller.from_pretrained(get_stock_directory(kind), device="cpu"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_fills_satisfy_blanks_and_preserve_context(load_stock, kind, seed):
    infiller = load_stock(kind)
    generator = random.Random(f"{kind}{seed}")
    parts = ["".join(generator.choices(CONTEXT_PIECES, k=generator.randint(0, 3)))]
    for _ in range(2):
        blank_type = generator.choice(infiller.blank_types[-3:])
        low = 1 if blank_type == "word" else generator.randint(1, 2)
        start = generator.choice(["", "", "Th", "naïve"])
        parts += [Blank(blank_type, low, low + 1, start, ("the", "a cat"))]
        parts += ["".join(generator.choices(CONTEXT_PIECES, k=generator.randint(0, 3)))]
    best = infiller.infill(parts, num=2, samples=4, seed=seed)
    results = [best, *best.alternatives]
    assert [r.score for r in results] == sorted((r.score for r in results), reverse=True)
    for result in results:
        edges = [0, *(offset for fill in result.fills for offset in (fill.start, fill.end)), None]
        ranges = zip(edges[::2], edges[1::2], strict=True)
        assert [result.text[start:end] for start, end in ranges] == parts[::2]
        for blank, fill in zip(parts[1::2], result.fills, strict=True):
            assert fill.text.startswith(blank.start)
            assert blank.min_words <= count_words(fill.text) <= blank.max_words
            assert not re.search(r"(?i)\ufffd|<\w+>|\n|\bthe\b|\ba cat\b", fill.text)


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_fill_contains_required_words(load_stock, kind):
    best = load_stock(kind).infill("The [phrase require=oil,Zed words=-4] sat.", num=2, samples=4)
    for result in (best, *best.alternatives):
        assert {"oil", "zed"} <= set(re.findall(r"[^\W_]+", result.text.lower()))


@pytest.mark.parametrize("kind", ["masked", "bart", "t5"])
def test_phrase_blank_considers_one_word_fills(load_stock, kind):
    proposer = load_stock(kind).proposer
    query = BlankQuery(parse_template("The [phrase words=-3] sat."), (), sample_count=2)
    processors = Processors(None, proposer.tokenizer, 1)
    (fills,) = proposer.propose_fills([proposer.build_search(query)], 1, processors)
    assert 1 in map(count_words, fills)


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_result_is_independent_of_batch(load_stock, kind):
    infiller = load_stock(kind)
    texts = ["The [ngram words=-2] sat.", "A hen sat in the [word], by the [word].", "No blank."]
    expected = [infiller.infill(text, samples=4).text for text in texts]
    assert [result.text for result in infiller.infill(texts, samples=4)] == expected


@pytest.mark.parametrize(
    ("kind", "prompt", "decoder_prefix", "end"),
    [
        ("masked", "The<mask> sat on<mask>.", "", "<mask>"),
        ("bart", "The<mask> sat on<mask>.", "</s>The", " sat on"),
        ("t5", "The<extra_id_0> sat on<extra_id_1>.", "<pad><extra_id_0>", "<extra_id_1>"),
        ("fim", "<fim_prefix>The<fim_suffix> sat on<fim_middle>", "", "</s>"),
        ("instruction", "\n\nThe ___ sat on ___.</s>Reply:The", "", " sat on"),
    ],
)
def test_prompt_has_the_models_format(load_stock, kind, prompt, decoder_prefix, end):
    proposer = load_stock(kind).proposer
    search = proposer.build_search(BlankQuery(parse_template("The ___ sat on ___."), ()))
    decode = proposer.tokenizer.decode
    prompt_ids = [proposer.tokenizer.mask_token_id if i < 0 else i for i in search.prompt]
    assert decode(prompt_ids).endswith(prompt)
    assert (decode(search.decoder_prefix), decode(search.end_ids)) == (decoder_prefix, end)


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_long_text_is_truncated_around_the_blank(load_stock, kind):
    text = "A hen sat. " * 500 + "Stir the [word] and boil. " + "A fox ran. " * 500
    proposer = load_stock(kind).proposer
    search = proposer.build_search(BlankQuery(parse_template(text), ()))
    prompt = proposer.tokenizer.decode(search.prompt)
    assert len(search.prompt) < 900 and re.search("sat. Stir the.{1,12} and boil. A fox", prompt)


def test_masked_score_is_the_chain_of_mask_probabilities(load_stock, get_stock_directory):
    infiller = load_stock("masked")
    model = AutoModelForMaskedLM.from_pretrained(get_stock_directory("masked"))
    left, fill, right = infiller.tokenizer(["The", " foxes", " sat."]).input_ids
    expected = 0
    for index, token in enumerate(fill):
        masks = [infiller.tokenizer.mask_token_id] * (len(fill) - index)
        logits = model(torch.tensor([left + fill[:index] + masks + right])).logits
        expected += logits[0, len(left) + index].log_softmax(-1)[token].item()
    assert len(fill) > 1
    assert infiller.score("The ___ sat.", ["foxes"])[0].score == pytest.approx(expected, abs=1e-3)
    best = infiller.infill("The [word] sat.", temperature=0)
    (rescored,) = infiller.score("The [word] sat.", [best.fills[0].text])
    assert rescored.score == pytest.approx(best.score, abs=1e-3)


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_denoiser_score_equals_teacher_forcing(load_stock, get_stock_directory, kind):
    infiller = load_stock(kind)
    model = AutoModelForSeq2SeqLM.from_pretrained(get_stock_directory(kind))
    text = "The [ngram words=-3] sat."
    search = infiller.proposer.build_search(BlankQuery(parse_template(text), ()))
    best = infiller.infill(text, num=3, samples=4)
    for result in [best, *best.alternatives, *infiller.score(text, ["old cat", "old", "hen"])]:
        fill = result.fills[0].text
        labels = infiller.tokenizer.encode(f" {fill}") + search.end_ids
        decoder_ids = torch.tensor([[*search.decoder_prefix, *labels[:-1]]])
        logits = model(torch.tensor([search.prompt]), decoder_input_ids=decoder_ids).logits
        log_prob = logits[0, -len(labels) :].log_softmax(-1)[range(len(labels)), labels].sum()
        expected = log_prob.item() + WORD_BONUS * count_words(fill)
        assert result.score == pytest.approx(expected, abs=1e-2)


def test_masked_model_writes_a_word_of_several_tokens(load_stock):
    infiller = load_stock("masked")
    result = infiller.infill(["A [word start=xyz] sat.", "A xy[word]s sat."])
    assert re.fullmatch(r"A xyz\S* sat\.", result[0].text)
    assert re.fullmatch(r"A xy\S+s sat\.", result[1].text) and not result[1].fills[0].forced


def test_wordpiece_model_writes_chinese_without_spaces(tmp_path):
    names = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *"我去北京了。"]
    tokenizer = BertTokenizer(vocab={name: index for index, name in enumerate(names)})
    infiller = Infiller.from_pretrained(save_stock_model(tmp_path, "bert", tokenizer), device="cpu")
    assert re.fullmatch("我去[我去北京了]{2}了。", infiller.infill("我去[ngram words=2]了。").text)


@pytest.mark.parametrize("kind", ["t5", "fim"])
def test_logits_processor_masks_tokens(load_stock, kind):
    infiller = load_stock(kind)
    vocabulary = infiller.tokenizer.get_vocab().items()
    allowed = re.compile("[Ġxyz]+|<.+>").fullmatch
    processor = SuppressTokensLogitsProcessor([i for name, i in vocabulary if not allowed(name)])
    result = infiller.infill("The [word] sat.", logits_processor=[processor])
    assert re.fullmatch("[xyz]+", result.fills[0].text)


@pytest.mark.parametrize("kind", ["masked", "bart", "instruction"])
def test_unsupported_logits_processor_is_refused(load_stock, kind):
    with pytest.raises(InputError, match="does not support logits_processor"):
        load_stock(kind).infill("The ___ sat.", logits_processor=[lambda _, scores: scores])


def test_auto_loads_only_the_models_that_the_blanks_need(load_stock, infiller):
    names = []

    def load_proposer(name):
        names.append(name)
        return infiller.proposer if name == STARTER else load_stock("masked").proposer

    auto = Infiller(load_proposer)
    assert auto.infill("No blank.").text == "No blank."
    assert auto.infill("A [word] sat.") == load_stock("masked").infill("A [word] sat.")
    assert names == [AUTO_MODELS["word"]]
    sentence = "A hen sat. [sentence words=-2]"
    texts = [sentence, f"{sentence} A [word].", f"A [word]. {sentence}"]
    results = auto.infill(texts, num=2, samples=4)
    assert names == [AUTO_MODELS["word"], STARTER]
    assert results[0].text == infiller.infill(sentence, num=2, samples=4).text
    assert [r.text for r in results] == [auto.infill(t, num=2, samples=4).text for t in texts]
    options = {"logits_processor": [lambda _, scores: scores], "samples": 2}
    assert auto.infill("A [word] sat.", **options) == infiller.infill("A [word] sat.", **options)


def test_unsupported_requests_are_refused(load_stock):
    infiller = load_stock("masked")
    with pytest.raises(InputError, match=r"cannot fill \[sentence\] blanks"):
        infiller.infill("[sentence]")
    with pytest.raises(InputError, match="at most 24 tokens"):
        infiller.infill("[ngram words=30]")
    with pytest.raises(InputError, match="scores fills of 1 to 24 tokens"):
        infiller.score("___", [""])
    with pytest.raises(InputError, match="cannot be evaluated"):
        evaluate(infiller, ["The cat sat."])
    with pytest.raises(InputError, match="cannot fill blanks without training"):
        load_stock("gpt2")
