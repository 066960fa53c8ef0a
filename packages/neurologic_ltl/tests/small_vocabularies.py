"""Tokenizers with a given list of tokens."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from .random_formulas import PIECES

END_TOKEN = 2
FIRST_TOKEN = 3
ALL_BYTES = [bytes([byte]) for byte in range(256)]
SPLIT_PIECES = [
    b" \xe5",
    b"\xe5\x8c",
    b"\x97\xe4",
    b"\xba\xac",
    b"\xa9 a",
    b"\xf0\x9f",
    b"\x8e\x82",
]
"""Each starts or ends inside one of the characters 北, 京, é and 🎂."""
TEXT_PIECES = [*dict.fromkeys(piece.encode() for piece in [*PIECES, " and"]), *SPLIT_PIECES]


def build_tokenizer(pieces):
    """The distinct byte strings in `pieces` get the ids from `FIRST_TOKEN` on."""
    alphabet = bytes_to_unicode()
    names = ("".join(map(alphabet.get, piece)) for piece in dict.fromkeys(pieces))
    ids = {name: index for index, name in enumerate(["<pad>", "<s>", "</s>", *names])}
    backend = Tokenizer(models.WordLevel(ids, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special)
