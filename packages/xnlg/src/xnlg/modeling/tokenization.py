"""Builds tokenizers: a trimmed pretrained one, a new SentencePiece one, or XLM's BPE."""

import io
import json
from collections.abc import Collection, Iterable, Mapping, Sequence

import sentencepiece
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from steertext_shared.errors import InputError

WORD_END = "</w>"
XLM_SPECIAL_TOKEN_COUNT = 14
# With this Unigram score, a special token never matches the same characters in an input text.
_MIN_SCORE = -1000.0
_SPECIAL_TOKENS = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}
_XLM_SPECIAL_TOKENS = _SPECIAL_TOKENS | {"bos": "</s>", "mask": "<special1>"}


def _wrap_backend(backend: Tokenizer, special_tokens: Mapping[str, str]) -> PreTrainedTokenizerBase:
    options = {f"{role}_token": token for role, token in special_tokens.items()}
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=512, **options)


def trim_tokenizer(
    tokenizer: PreTrainedTokenizerBase, used_ids: Collection[int] | None, vocab_size: int
) -> tuple[PreTrainedTokenizerBase, list[int]]:
    """Return a copy with only `used_ids`, and each remaining token's id in `tokenizer`.

    If `used_ids` is `None`, the first `vocab_size` tokens remain. Special tokens and single
    characters always do, so that trimming introduces no unknown tokens.
    """
    special_tokens = {role: getattr(tokenizer, f"{role}_token") for role in _SPECIAL_TOKENS}
    special_tokens["bos"] = tokenizer.cls_token or special_tokens["bos"]
    special_tokens["eos"] = tokenizer.sep_token or special_tokens["eos"]
    if None in special_tokens.values():
        raise InputError(
            "the encoder's tokenizer lacks a start, end, padding, unknown or mask token"
        )
    serialized = json.loads(tokenizer.backend_tokenizer.to_str())
    model = serialized["model"]
    old_ids = tokenizer.get_vocab()
    old_tokens = sorted(old_ids, key=old_ids.get)[:vocab_size]
    required_tokens = {
        token
        for token in old_tokens
        if used_ids is None or old_ids[token] in used_ids or _is_character_or_byte(token)
    }
    required_tokens.update(special_tokens.values())
    if model["type"] == "BPE":
        if model["end_of_word_suffix"] != WORD_END:
            raise InputError("the encoder must have a SentencePiece, WordPiece or XLM vocabulary")
        required_tokens.update(old_tokens[:XLM_SPECIAL_TOKEN_COUNT])
        for left, right in reversed(model["merges"]):  # a merged token requires both its parts
            required_tokens.update((left, right) if left + right in required_tokens else ())
    tokens = [token for token in old_tokens if token in required_tokens]
    token_ids = [old_ids[token] for token in tokens]
    if model["type"] == "BPE":
        merges = [tuple(pair) for pair in model["merges"] if "".join(pair) in required_tokens]
        return build_bpe_tokenizer(tokens, merges), token_ids
    if model["type"] == "Unigram":
        scores = dict(model["vocab"]) | dict.fromkeys(special_tokens.values(), _MIN_SCORE)
        model["vocab"] = [[token, scores.get(token, _MIN_SCORE)] for token in tokens]
        model["unk_id"] = tokens.index(special_tokens["unk"])
    else:
        model["vocab"] = {token: index for index, token in enumerate(tokens)}
    serialized |= {"added_tokens": [], "post_processor": None, "padding": None, "truncation": None}
    return _wrap_backend(Tokenizer.from_str(json.dumps(serialized)), special_tokens), token_ids


def _is_character_or_byte(token: str) -> bool:
    text = token.removeprefix("##").removesuffix(WORD_END)
    return len(text) <= 1 or (token.startswith("<0x") and len(token) == 6)


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> PreTrainedTokenizerBase:
    """Train a SentencePiece Unigram model, with byte fallback, on a sample of `texts`."""
    buffer = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=buffer,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            input_sentence_size=2_000_000,
            normalization_rule_name="nfkc",
            control_symbols=[_SPECIAL_TOKENS["pad"], _SPECIAL_TOKENS["mask"]],
            minloglevel=2,
        )
    except RuntimeError as error:
        cause = str(error).rpartition("] ")[2]
        raise InputError(f"cannot train a vocabulary of {vocab_size} tokens ({cause})") from None
    processor = sentencepiece.SentencePieceProcessor(model_proto=buffer.getvalue())
    pieces = [
        (processor.id_to_piece(index), processor.get_score(index) or _MIN_SCORE)
        for index in range(len(processor))
    ]
    # With all printable ASCII characters, a literal "<s>" or "<0x41>" is encoded as plain text.
    characters = map(chr, range(33, 127))
    pieces += [(c, _MIN_SCORE / 50) for c in characters if processor[c] == processor.unk_id()]
    backend = Tokenizer(models.Unigram(pieces, processor.unk_id(), byte_fallback=True))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return _wrap_backend(backend, _SPECIAL_TOKENS)


def convert_fastbpe_token(token: str) -> str:
    """fastBPE marks non-final tokens with `@@`, and `tokenizers` final ones with `WORD_END`."""
    if token in _SPECIAL_TOKENS.values() or (token.startswith("<special") and token.endswith(">")):
        return token
    return token.removesuffix("@@") if token.endswith("@@") else token + WORD_END


def build_bpe_tokenizer(
    tokens: Sequence[str], merges: Sequence[tuple[str, str]]
) -> PreTrainedTokenizerBase:
    """Build XLM's tokenizer. Tokens that occur only in `merges` get the ids after `tokens`."""
    merge_tokens = [token for left, right in merges for token in (left, right, left + right)]
    ids = {token: index for index, token in enumerate(dict.fromkeys([*tokens, *merge_tokens]))}
    backend = Tokenizer(
        models.BPE(ids, list(merges), unk_token=_SPECIAL_TOKENS["unk"], end_of_word_suffix=WORD_END)
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.BPEDecoder()
    backend.add_special_tokens(
        [token for token in tokens[:XLM_SPECIAL_TOKEN_COUNT] if not token.endswith(WORD_END)]
    )
    return _wrap_backend(backend, _XLM_SPECIAL_TOKENS)
