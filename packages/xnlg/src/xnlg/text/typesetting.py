"""XLM's word tokenization, detokenization, and Chinese and Japanese punctuation."""

import unicodedata
from functools import cache
from typing import TYPE_CHECKING

import regex

if TYPE_CHECKING:
    from sacremoses import MosesDetokenizer, MosesPunctNormalizer, MosesTokenizer

_CJK = r"[\p{Han}\p{Hiragana}\p{Katakana}。、《》【】「」，？！：；（）]"
_TO_FULL_WIDTH = str.maketrans(",?!:;", "，？！：；")
_CJK_PUNCTUATION = regex.compile(rf"(?<={_CJK}[”\"]? ?)[,?!:;]|[,?!:;](?= ?[“\"]?{_CJK})|[?!]$")
_CJK_SPACE = regex.compile(rf"(?<={_CJK}) +| +(?={_CJK})")


def tokenize_like_xlm(text: str, language: str, *, lowercase: bool = True) -> str:
    """Return the words of `text`, separated by spaces. `lowercase` also removes accents."""
    normalizer, tokenizer, _ = _load_moses(language)
    if language == "zh":
        import rjieba

        text = normalizer.normalize(" ".join(rjieba.cut(text)))
    else:
        text = tokenizer.tokenize(normalizer.normalize(text), escape=False, return_str=True)
    if not lowercase:
        return text
    return regex.sub(r"\p{Mn}", "", unicodedata.normalize("NFD", text.lower()))


def detokenize_words(text: str, language: str) -> str:
    """Remove the spaces that word tokenization inserts around punctuation."""
    text = regex.sub(r"(?<=\w) (['’-]) (?=\w)|(?<=\d) ([.,]) (?=\d)", r"\1\2", text)
    return _load_moses(language)[2].detokenize(text.split(), unescape=False)


def typeset_text(text: str, language: str) -> str:
    """Collapse whitespace. In Chinese and Japanese, restore the full-width punctuation."""
    text = " ".join(text.split())
    if language not in ("zh", "ja") or not regex.search(_CJK, text):
        return text
    text = regex.sub(r"\(([^()]*)\)", r"（\1）", text)
    text = _CJK_PUNCTUATION.sub(lambda match: match[0].translate(_TO_FULL_WIDTH), text)
    return _CJK_SPACE.sub("", text)


@cache
def _load_moses(language: str) -> tuple[MosesPunctNormalizer, MosesTokenizer, MosesDetokenizer]:
    from sacremoses import MosesDetokenizer, MosesPunctNormalizer, MosesTokenizer

    normalizer = MosesPunctNormalizer(
        language, pre_replace_unicode_punct=True, post_remove_control_chars=True
    )
    return normalizer, MosesTokenizer(language), MosesDetokenizer(language)
