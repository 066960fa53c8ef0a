"""English inflections of words and phrases."""

from dataclasses import replace
from functools import lru_cache

from neurologic_ltl.logic.formula import Formula, Phrase, join_formulas
from steertext_shared.tokenization.words import WORD


@lru_cache(maxsize=1 << 14)
def inflect_word(
    word: str, parts_of_speech: tuple[str, ...] = ("NOUN", "VERB", "ADJ")
) -> list[str]:
    """Return `word`, then its other forms in the same letter case."""
    import lemminflect  # slow to import

    forms = [word]
    lemmas_by_part = lemminflect.getAllLemmas(word)
    # A lemma is not also read as an inflection: "ground" and "saw" do not match "grind" and "see".
    is_lemma = any(word in lemmas for lemmas in lemmas_by_part.values())
    for part in parts_of_speech:
        for lemma in lemmas_by_part.get(part, ()):
            if lemma == word or not is_lemma:
                tables = lemminflect.getAllInflections(lemma, upos=part)
                forms += [form for table in tables.values() for form in table]
    if not lemmas_by_part and word.isascii() and word.isalpha() and len(word) > 2:
        forms += lemminflect.getAllInflectionsOOV(word, upos="NOUN").get("NNS", ())
    return list(dict.fromkeys(forms))


def inflect_phrase(text: str) -> list[str]:
    """Return `text`, then each variant of it in which one word is inflected."""
    forms = [
        text[: word.start()] + form + text[word.end() :]
        for word in WORD.finditer(text)
        for form in inflect_word(word[0])
    ]
    return list(dict.fromkeys([text, *forms]))


def inflect_formula(formula: Formula) -> Formula:
    """Replace each plain phrase, negated or not, by the disjunction of its forms."""
    if not isinstance(formula, Phrase):
        return replace(formula, operands=tuple(map(inflect_formula, formula.operands)))
    if formula.kind != "phrase":
        return formula
    return join_formulas("|", map(Phrase, inflect_phrase(formula.text)))
