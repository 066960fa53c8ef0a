import random

from ilm import Example, Span
from ilm.data.splitting import split_example, split_into_short_pieces


def test_short_pieces_are_whole_sentences():
    text = " ".join(f"The cat {number} sat down." for number in range(300))
    pieces = [piece.text for piece in split_into_short_pieces(Example(text))]
    assert " ".join(pieces) == text
    assert all(piece.startswith("The") for piece in pieces)
    assert min(map(len, pieces)) < 50 < 500 < max(map(len, pieces))


def test_splitting_preserves_text_and_spans():
    generator = random.Random(0)
    for _ in range(500):
        text = "a" + "".join(
            generator.choices(["ab", "cd", " ", ". ", "\n", "\n\n"], k=generator.randint(0, 80))
        )
        max_tokens = generator.randint(8, 40)
        start = generator.randrange(len(text))
        example = Example(text, (Span(start, len(text) - start, "ngram"),))
        pieces = split_example(example, range(len(text)), max_tokens)
        assert all(len(piece.text) <= max_tokens for piece in pieces)
        assert "".join("".join(piece.text for piece in pieces).split()) == "".join(text.split())
        masked_text = "".join(p.text[span.offset : span.end] for p in pieces for span in p.spans)
        assert "".join(masked_text.split()) == "".join(text[start:].split())
