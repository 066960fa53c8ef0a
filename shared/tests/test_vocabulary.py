import pytest

from steertext_shared.tokenization.vocabulary import Vocabulary
from tiny_models import build_tiny_tokenizer


@pytest.mark.parametrize("byte_level", [True, False])
def test_the_vocabulary_decodes_like_the_tokenizer(byte_level):
    tokenizer = build_tiny_tokenizer(byte_level=byte_level)
    vocabulary = Vocabulary(tokenizer)
    text = " The cat, a snowmobile." + " naïve 北京 🙂" * byte_level
    for tokens in (
        tokenizer.encode(text.removeprefix(" " * (not byte_level))),
        vocabulary.encode_shortest(text.encode()),
    ):
        assert vocabulary.decode([1, *tokens, 2]) == text
        assert tokenizer.decode(tokens).strip() == text.strip()
    assert (vocabulary.encode_shortest("北".encode()) is None) != byte_level
