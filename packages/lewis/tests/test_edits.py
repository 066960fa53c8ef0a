import random

import Levenshtein
import pytest

from lewis.edits.detokenization import EditDetokenizer
from lewis.edits.masking import add_span_noise, mask_words, select_style_words
from lewis.edits.operations import (
    Tag,
    apply_edits,
    build_template,
    compute_tags,
    compute_word_edits,
    format_operations,
    select_tags,
    split_template,
)
from lewis.edits.words import (
    MASK,
    is_punctuation,
    is_within_limit,
    split_long_sentence,
    split_sentences,
    split_words,
)


def to_words(text):
    return tuple(text.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("i ca n't go , it 's $ _num_ ...", "i can't go , it's $ _num_ ..."),
        ("I can’t go, it’s $5.50...", "i can't go , it's $ 5.50 ..."),
        ("(So-so) at 3:30,really!!", "( so-so ) at 3:30 , really !!"),
        ("<mask> </s>", "< mask > < / s >"),
        ("很好。 cafe\u0301 👨‍👩‍👧", "很 好 。 café 👨‍👩‍👧"),
        ("See https://example.org/a?b=1.", "see https://example.org/a?b=1 ."),
    ],
)
def test_prose_and_tokenized_text_give_the_same_words(text, expected):
    assert split_words(text, lowercase=True).words == to_words(expected)


def test_sentences_end_at_punctuation_and_at_line_breaks():
    sentences = split_sentences("It was cold. We left!\r\nno stop\n\n \nlast one")
    assert [sentence.words[0] for sentence in sentences] == ["It", "We", "no", "last"]


def test_a_long_sentence_is_split_into_parts_within_the_limit():
    text = "on and " * 50 + "on, " + "and on " * 60 + "x" * 500 + " end"
    parts = [part.words for part in split_long_sentence(split_words(text))]
    assert all(map(is_within_limit, parts)) and parts[0][-1] == ","
    assert sum(parts, ()) == tuple(word for word in split_words(text).words if len(word) < 500)


@pytest.mark.parametrize(
    ("source", "target", "operations", "template"),
    [
        ("it is good", "it is not good", "KEEP KEEP INSERT KEEP", "it is <mask> good"),
        ("good", "not good", "INSERT KEEP", "<mask> good"),
        ("it is not good", "it is good", "KEEP KEEP DELETE KEEP", "it is good"),
        ("it is not bad .", "it is fine .", "KEEP KEEP REPLACE REPLACE KEEP", "it is <mask> ."),
        ("a b", "a b", "KEEP KEEP", "a b"),
    ],
)
def test_tags_and_templates(source, target, operations, template):
    tags = compute_tags(to_words(source), to_words(target))
    assert format_operations(tags) == operations
    assert build_template(to_words(source), tags) == to_words(template)


def test_word_edits_are_minimal_and_their_template_can_produce_the_target():
    rng = random.Random(0)
    for _ in range(500):
        source, target = (tuple(rng.choices("abcd", k=rng.randint(0, 8))) for _ in range(2))
        edits = compute_word_edits(source, target)
        rebuilt = list(source)
        for start, end, new in reversed(edits):
            rebuilt[start:end] = new
        assert tuple(rebuilt) == target
        cost = sum(max(end - start, len(new)) for start, end, new in edits)
        assert cost == Levenshtein.distance(source, target)
        first, *segments = split_template(build_template(source, compute_tags(source, target)))
        fills = [new for *_, new in edits if new]
        pairs = zip(fills, segments, strict=True)
        assert sum((fill + segment for fill, segment in pairs), first) == target


def test_the_most_probable_edits_are_selected():
    probabilities = [[0.7, 0, 0, 0.3], [0.1, 0.3, 0.6, 0], [0.4, 0.6, 0, 0]]
    assert select_tags(probabilities, 0.5, 9) == [Tag.KEEP, Tag.DELETE, Tag.REPLACE]
    assert select_tags(probabilities, 0.2, 9) == [Tag.INSERT, Tag.DELETE, Tag.REPLACE]
    assert select_tags(probabilities, 0.2, 1) == [Tag.KEEP, Tag.DELETE, Tag.KEEP]


def test_attention_templates():
    sentence = to_words("so very good and cheap food here today .")
    attention = [0.5, 0.0, 0.9, 0.0, 0.4, 0.0, 0.0, 0.0, 1.0]
    # "so" ranks third, but is never masked.
    assert select_style_words(sentence, attention, include_punctuation=True) == [8, 2]
    assert select_style_words(sentence, attention, include_punctuation=False) == [2, 4]
    assert mask_words(to_words("a b c"), [0, 1]) == (MASK, MASK, "c")
    assert mask_words(to_words("a b"), []) == ("a", "b", MASK, ".")


def test_span_noise_removes_30_percent_of_words_and_preserves_order():
    rng = random.Random(0)
    sentence = tuple(map(str, range(20)))
    for _ in range(200):
        remaining = [word for word in add_span_noise(sentence, rng, ("x",)) if word.isdigit()]
        assert len(remaining) == 14
        assert remaining == sorted(remaining, key=int)


def detokenize_target(text, target):
    sentence = split_words(text, lowercase=True)
    detokenizer = EditDetokenizer(
        text, sentence, lowercase=True, is_common_word=lambda word: word != "luigi"
    )
    word_edits = compute_word_edits(sentence.words, to_words(target))
    return apply_edits(text, tuple(detokenizer.convert_edits(word_edits)))


@pytest.mark.parametrize(
    ("text", "target", "expected"),
    [
        ("The  soup was\tcold. ", "the soup was hot .", "The  soup was\thot. "),
        ("Cold soup!", "hot soup !", "Hot soup!"),
        ("Good soup!", "not good soup !", "Not good soup!"),
        ("Not good soup!", "good soup !", "Good soup!"),
        ("Luigi smiled.", "sadly luigi smiled .", "Sadly Luigi smiled."),
        ("I left.", "sadly i left .", "Sadly I left."),
        ("We liked it.", "i didn't like it .", "I didn't like it."),
        ("It’s good.", "it's not what i'd want .", "It’s not what I’d want."),
        ("i like it .", "i don't like it .", "i do n't like it ."),
        ("i ca n't go .", "i can go !", "i can go !"),
        ("It was AWFUL.", "it was great .", "It was GREAT."),
        ("NEVER AGAIN", "always again", "ALWAYS AGAIN"),
        ("Cold, rude.", "cold and rude .", "Cold and rude."),
        ("Cold and rude.", "cold , rude .", "Cold, rude."),
        ("Cold, rude.", "cold rude .", "Cold rude."),
        ("It was good enough.", "it was good .", "It was good."),
        ('A "not good" meal', 'a " good " meal', 'A "good" meal'),
        ('A "good" meal', 'a " not good " meal', 'A "not good" meal'),
        ('A "good" meal', 'a " good one " meal', 'A "good one" meal'),
        ('"Good," he said', '" bad , " he said', '"Bad," he said'),
        ("It was fine", "it was fine at best .", "It was fine at best."),
        ("It was fine.", "it was fine at best .", "It was fine at best."),
        ("Food at Best Buy is bad.", "food at best buy is best .", "Food at Best Buy is best."),
        ("The tea was good !", "the tea wasn't good !", "The tea wasn't good !"),
        ("Avoid ebay.com", "ebay.com", "ebay.com"),
        ("汤很好。", "汤 很 不 好 。", "汤很不好。"),
    ],
)
def test_new_words_match_the_case_and_spacing_of_the_source(text, target, expected):
    assert detokenize_target(text, target) == expected


def test_detokenized_text_splits_into_exactly_the_target_words():
    def split_punctuation(words):  # equal punctuation characters merge when they become adjacent
        return [part for word in words for part in (word if is_punctuation(word) else [word])]

    rng = random.Random(0)
    vocabulary = ["tea", "Good", "BAD", "I", "can't", "é", "!", "(", ")", '"', "$", "👍", "好"]
    for _ in range(3000):
        parts = rng.choices(vocabulary, k=rng.randint(1, 6))
        text = "".join(part + rng.choice(["", " ", " ", "  "]) for part in parts)
        target = list(split_words(text, lowercase=True).words)
        for _ in range(rng.randint(1, 2)):
            index = rng.randint(0, len(target))
            new = rng.choices(vocabulary, k=rng.randint(0, 2))
            target[index : index + rng.randint(0, 2)] = map(str.lower, new)
        if target:
            output = detokenize_target(text, " ".join(target))
            actual = split_words(output, lowercase=True).words
            assert split_punctuation(actual) == split_punctuation(target), (text, output)
