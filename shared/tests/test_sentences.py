import pytest

from steertext_shared.tokenization.sentences import find_sentence_spans


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("de", ["Er kam am 3. Oktober nach Bonn.", "Dann ging er."]),
        ("ru", ["Он живёт на ул. Ленина в Москве.", "Это далеко."]),
        ("el", ["Πού είναι το σπίτι;", "Είναι εδώ."]),
    ],
)
def test_sentence_spans_follow_the_language(language, sentences):
    text = " ".join(sentences)
    spans = find_sentence_spans(text, (0, len(text)), language)
    assert [text[start:end] for start, end in spans] == sentences
    assert spans != find_sentence_spans(text, (0, len(text)))


def test_french_titles_do_not_end_a_sentence():
    text = "Il a vu M. Dupont hier. Il part."
    assert find_sentence_spans(text, (0, len(text)), "fr") == [(0, 23), (24, 32)]
