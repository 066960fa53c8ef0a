from dataclasses import replace

import pytest

from ilm import Example, Span
from ilm.data.examples import InvalidMaskError
from ilm.modeling.layout import Layout, Markers, Role
from ilm.modeling.tokenization import align_spans
from tiny_models import build_tiny_tokenizer

EXAMPLE = Example("The cat and the dog", (Span(4, 3, "word"), Span(16, 3, "ngram")))
START = "<|startofinfill|>"
END = "<|endofinfill|>"
CONTEXT = "The<|infill_word|> and the<|infill_ngram|>"


@pytest.mark.parametrize(
    ("task", "sequence"),
    [
        ("ilm", f"{CONTEXT}{START} cat{END} dog{END}"),
        ("lm", f"{START}The cat and the dog{END}"),
        ("lmrev", f"{START} dog the and catThe{END}"),
        ("lmall", f"{CONTEXT}{START}The cat and the dog{END}"),
        ("no-context", f"{START} cat{END} dog{END}"),
    ],
)
def test_paper_layout_encodes_each_task(task, sequence):
    tokenizer = build_tiny_tokenizer()
    layout = Layout(tokenizer, Markers.for_paper_layout(tokenizer, ["word", "ngram"]), task, 64)
    tokens, roles = layout.encode_example(EXAMPLE)
    assert tokenizer.decode(tokens) == sequence
    masked = [token for token, role in zip(tokens, roles, strict=True) if role == Role.MASKED]
    assert sorted(tokenizer.decode(masked).split()) == ["cat", "dog"]
    assert roles.count(Role.SPAN_END) == 2


def test_cue_does_not_leak_answer(infiller):
    changed = EXAMPLE._replace(text="The hen and the fox")
    original, modified = (infiller.layout.encode_example(example) for example in (EXAMPLE, changed))
    first = original.roles.index(Role.MASKED)
    assert original.token_ids[:first] == modified.token_ids[:first]
    assert infiller.model.tokenizer.decode(original.token_ids).endswith(
        ":The cat| cat and the dog|"
    )


def test_hint_repeats_marker_and_right_context_up_to_next_blank(infiller):
    layout = replace(infiller.layout, markers=replace(infiller.layout.markers, cue=2, hint=9))
    decode = layout.tokenizer.decode
    tokens, roles = layout.encode_example(EXAMPLE)
    newline = decode(layout.markers.start[:1])
    assert decode(tokens).endswith(
        f": [word] and the{newline}The cat| [ngram]{newline} and the dog|"
    )
    assert (
        layout.build_prompt(*align_spans(layout.tokenizer, EXAMPLE))
        == tokens[: roles.index(Role.MASKED)]
    )


def test_marker_text_in_context_is_escaped(infiller):
    tokens, _ = infiller.layout.encode_example(Example("a [word] </s> cat", (Span(14, 3, "word"),)))
    assert infiller.model.tokenizer.decode(tokens).count(" [word]") == 1
    assert infiller.model.tokenizer.eos_token_id not in tokens


def test_spans_that_share_a_token_are_dropped(infiller):
    with pytest.raises(InvalidMaskError, match="share a token"):
        infiller.layout.encode_example(Example("a cat", (Span(2, 1, "word"), Span(3, 2, "word"))))
