from lewis.edits.words import MASK
from lewis.modeling.serialization import resolve_run_directory
from lewis.modeling.tokenization import Seq2SeqInput, encode_prompts, encode_sentences


def test_each_token_maps_to_its_word(tokenizer):
    sentence = ("the", "zebra", MASK, "很", "!")
    encoded = encode_sentences(tokenizer, [sentence])[0]
    for word_number, word in enumerate(sentence, start=1):
        token_ids = [token for token, number in zip(*encoded, strict=True) if number == word_number]
        assert tokenizer.decode(token_ids).strip() == word
    positions = encoded.get_tag_positions(5)
    assert [encoded.word_numbers[position] for position in positions] == [0, 1, 2, 3, 4, 5]


def test_the_generator_prompt_has_style_template_and_source(tokenizer):
    (prompt,) = encode_prompts(tokenizer, [Seq2SeqInput((MASK, "tea"), ("bad", "tea"), "glad")])
    assert tokenizer.decode(prompt) == "<s>glad</s><mask> tea</s>bad tea</s>"


def test_the_starter_weights_are_within_the_size_limits():
    paths = resolve_run_directory("starter").rglob("*.safetensors")
    sizes = [path.stat().st_size for path in paths]
    assert len(sizes) == 3 and max(sizes) <= 8e6 and sum(sizes) <= 16e6
