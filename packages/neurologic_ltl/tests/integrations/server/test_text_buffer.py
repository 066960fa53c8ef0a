import random

from neurologic_ltl import SearchConfig, parse, satisfies
from neurologic_ltl.integrations.server.text_buffer import TextBuffer
from neurologic_ltl.logic.clauses import MatchRules, compile_clauses
from neurologic_ltl.types import Request


def create_buffer(decoder, formula, stop_strings, prompt="The"):
    request = Request(prompt, parse(formula), SearchConfig())
    clause = compile_clauses(request.constraint, MatchRules())
    return TextBuffer(decoder.encode_request(request), clause, stop_strings)


def test_pieces_join_to_the_text_before_the_first_stop_string(decoder, tokenizer):
    rng = random.Random(0)
    parts = [" the", " cat", "t", "h", "e", " ", "é", "北", "\n"]
    for _ in range(300):
        tokens = tokenizer.encode("".join(rng.choices(parts, k=12)))
        stop_strings = ["".join(rng.choices(parts, k=2))[rng.randrange(2) :] for _ in range(2)]
        prompt = rng.choice(["The", ""])  # without one, leading whitespace is stripped
        buffer = create_buffer(decoder, "", stop_strings, prompt)
        text = ""
        for length, token in enumerate(tokens, 1):
            text += buffer.append_token(token, is_last=length == len(tokens))
            prefix = decoder.vocabulary.decode(tokens[:length])
            if offsets := [prefix.find(stop) for stop in stop_strings if stop in prefix]:
                break
        expected = prefix[: min(offsets, default=None)]
        assert text == (expected if prompt else expected.lstrip())
        assert buffer.stop_reason == ("stop" if offsets else "length")


def test_excludes_a_stop_string_while_the_text_before_it_is_unsatisfied(decoder, tokenizer):
    buffer = create_buffer(decoder, "cat", ["t."])
    period, space = tokenizer.encode(". ")
    for part, is_excluded in [(" cat", True), (" sat", False)]:
        for token in tokenizer.encode(part):
            buffer.append_token(token, is_last=False)
        assert buffer.find_excluded([period, space]) == [is_excluded, False]
        assert satisfies(decoder.vocabulary.decode(buffer.tokens), "cat")
