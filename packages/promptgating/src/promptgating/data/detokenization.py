"""Detokenizes lower-cased English, such as the published Yelp corpora.

sacremoses would change the starters' training data. It does not join Penn Treebank contractions
("does n't") or convert their quotation marks, and differs on 7% of a sample of those sentences.
"""

import re
from functools import cache

_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"``|''", '"'),
        (r" (n't|'(?:s|t|m|d|ll|re|ve))\b", r"\1"),
        (r"\b(gon|wan) na\b", r"\1na"),
        (r"\bgot ta\b", "gotta"),
        (r" ([.,;:!?%)\]}])", r"\1"),
        (r"([(\[{$#]) ", r"\1"),
        (r'" ([^"]*) "', r'"\1"'),
        (r" / ", "/"),
    )
]


def detokenize_text(text: str) -> str:
    """If `text` is all lower case, also capitalize sentence starts, "I" and known names."""
    text = " ".join(text.split())
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    if text != text.lower():
        return text
    text = re.sub(r"(?<![\w'])[a-z]+", lambda word: _restore_case(word[0]), text)
    return re.sub(r'(?:^|(?<!\.)[.!?]"? )["(]?\w', lambda start: start[0].upper(), text)


@cache
def _restore_case(word: str) -> str:
    from textblob.en import lexicon

    capitalized = word.capitalize()
    is_name = len(word) > 3 and word not in lexicon and capitalized in lexicon
    return capitalized if is_name or word == "i" else word
