"""Rule-based tense labelling of English text, from the finite verbs of its clauses.

`will`, `shall` and `be going to` are future. A perfect has the tense of its auxiliary. Other
modals, imperatives and fragments have none.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

TENSES = ("past", "present", "future")
UNDECIDED = "undecided"
TENSE_TEXT = "The tense of this sentence is the {} tense."
UNDECIDED_TEXT = "The tense of this sentence is {}."

_TOKEN = re.compile(r"(?i)\w+?(?=n['’]t\b)|n['’]t\b|['’](?:s|m|d|ll|re|ve)\b|\w+(?:-\w+)*|[^\w\s]")
_AUXILIARIES = {
    word: tense
    for tense, words in {
        "past": "was were had did",
        "present": "am is are has does 'm 're 've 's ai",
        "future": "will shall 'll wo sha",
        UNDECIDED: "can ca cannot could may might must should would ought 'd",
    }.items()
    for word in words.split()
}
_BE = frozenset("am is are 'm 're 's ai".split())
_SUBJECTS = frozenset("i you he she it we they".split())
_SINGULAR = frozenset("he she it this that everyone everything nobody someone who which".split())
_SUBORDINATORS = frozenset(
    """if when whenever while because although though unless until whether which who whom whose
    where what why how whatever since after before as than""".split()
)
_CLAUSE_SEPARATORS = frozenset(', ; : - – — ( ) " “ ” and but or so yet'.split())
_DESTINATIONS = frozenset("school work bed church class court market town".split())
_SENTENCE_ENDS = frozenset(".!?…")
_SUBORDINATE_WEIGHT = 0.3
_MAIN_VERB_DECAY = 0.45


class TaggedWord(NamedTuple):
    text: str
    """In lower case."""
    tag: str
    """The Penn Treebank part of speech."""
    offset: int


class FiniteVerb(NamedTuple):
    tense: str
    offset: int


def detect_tense(text: str, start: int = 0) -> str:
    """Return the weighted vote of the finite verbs from offset `start` on, or `undecided`.

    A sentence's first main verb has weight 1. Later and subordinate verbs have less.
    """
    votes: dict[str, float] = defaultdict(float)
    for sentence in _split_sentences(tag_words(text)):
        weight = 1.0
        for clause, is_main in _split_clauses(sentence):
            if (verb := _find_finite_verb(clause)) and verb.offset >= start:
                votes[verb.tense] += weight if is_main else _SUBORDINATE_WEIGHT
                weight *= _MAIN_VERB_DECAY if is_main else 1
    best = [tense for tense, weight in votes.items() if weight == max(votes.values())]
    return best[0] if len(best) == 1 else UNDECIDED


def tag_words(text: str) -> list[TaggedWord]:
    matches = list(_TOKEN.finditer(text))
    words = [match[0].replace("’", "'") for match in matches]
    return [
        TaggedWord(
            word.lower(),
            _get_tag(word, index == 0 or words[index - 1] in _SENTENCE_ENDS),
            match.start(),
        )
        for index, (word, match) in enumerate(zip(words, matches, strict=True))
    ]


@cache
def _get_tag(word: str, starts_sentence: bool) -> str:
    """Return the most frequent tag of `word`, regardless of context."""
    from textblob.en import lexicon, parser

    if word.lower() in lexicon and (starts_sentence or not word.istitle()):
        word = word.lower() if word.lower() != "i" else "I"
    return parser.find_tags([word])[0][1]


@cache
def get_verb_forms(word: str) -> frozenset[str]:
    """Return the tags of all verb forms that are spelled like `word`."""
    from lemminflect import getAllInflections, getAllLemmas

    return frozenset(
        tag
        for lemma in getAllLemmas(word, "VERB").get("VERB", ())
        for tag, spellings in getAllInflections(lemma, "VERB").items()
        if word in spellings
    )


def _split_sentences(words: list[TaggedWord]) -> Iterator[list[TaggedWord]]:
    ends = [index + 1 for index, word in enumerate(words) if word.text in _SENTENCE_ENDS]
    for start, end in zip([0, *ends], [*ends, len(words)], strict=True):
        yield words[start:end]


def _split_clauses(words: list[TaggedWord]) -> Iterator[tuple[list[TaggedWord], bool]]:
    """Yield each clause, and whether it is a main clause."""
    clause: list[TaggedWord] = []
    is_main = True
    is_question = bool(words) and words[-1].text == "?"
    for index, word in enumerate(words):
        has_verb = _find_finite_verb(clause) is not None
        next_word = words[index + 1] if index + 1 < len(words) else word
        if word.text in _CLAUSE_SEPARATORS and (
            has_verb or not is_main or word.text not in ("and", "or")
        ):
            yield clause, is_main
            clause = []
            is_main = is_main or word.text not in ("and", "or") or not has_verb
        elif _is_subordinator(word, is_first=not index, is_question=is_question):
            yield clause, is_main
            clause = [word] if word.text in ("that", "who", "which") else []
            is_main = False
        elif has_verb and _opens_clause(word, next_word):
            yield clause, is_main
            clause = [word]
            is_main = not is_main
        elif has_verb and word.text in _AUXILIARIES and not _is_in_verb_group(clause, word):
            yield clause, is_main
            clause = [clause[-1], word]
            is_main = not is_main
        else:
            clause.append(word)
    yield clause, is_main


def _is_subordinator(word: TaggedWord, *, is_first: bool, is_question: bool) -> bool:
    if is_first:
        return word.text in _SUBORDINATORS and not is_question
    return word.text in _SUBORDINATORS or word.text == "that"


def _opens_clause(word: TaggedWord, next_word: TaggedWord) -> bool:
    ambiguous = word.text in ("it", "you")  # these can be objects too
    return word.text in _SUBJECTS and (not ambiguous or next_word.text in _AUXILIARIES)


def _is_in_verb_group(clause: list[TaggedWord], word: TaggedWord) -> bool:
    before = _get_previous_word(clause, len(clause))
    return word.text == "'s" or (
        word.text == "had" and before.text in ("have", "has", "had", "'ve")
    )


def _get_previous_word(clause: list[TaggedWord], index: int) -> TaggedWord:
    """Skip adverbs and quantifiers. Return an empty word at the start of the clause."""
    earlier = (
        w for w in reversed(clause[:index]) if not (w.tag[:2] == "RB" or w.text in ("all", "both"))
    )
    return next(earlier, TaggedWord("", "", 0))


def _find_finite_verb(clause: list[TaggedWord]) -> FiniteVerb | None:
    """An auxiliary, or a verb after a subject pronoun, takes precedence over a likely verb."""
    likely = None
    for index, word in enumerate(clause):
        before = _get_previous_word(clause, index)
        rest = clause[index + 1 :]
        after = [w for w in rest if w.tag[:2] != "RB" and w.text not in _SUBJECTS]
        if word.text in _AUXILIARIES and _is_verb(word, before, rest):
            return FiniteVerb(_get_auxiliary_tense(word, after), word.offset)
        if word.text in ("do", "have") and rest and rest[0].text in ("i", "you", "we", "they"):
            return FiniteVerb("present", word.offset)
        if _is_subject(clause, before):
            if tense := _get_lexical_tense(word, before):
                return FiniteVerb(tense, word.offset)
        elif not likely and (tense := _guess_tense(word, before, after)):
            likely = FiniteVerb(tense, word.offset)
    return likely


def _is_subject(clause: list[TaggedWord], word: TaggedWord) -> bool:
    if word.text not in _SUBJECTS:
        return False
    return _get_previous_word(clause, clause.index(word)).tag[:2] not in ("VB", "TO")


def _guess_tense(word: TaggedWord, before: TaggedWord, after: list[TaggedWord]) -> str | None:
    """Handle a word after a noun, or a clause's first word, as in "Loved it"."""
    if before.tag[:2] in ("NN", "EX") or before.text in _SINGULAR:
        is_verb = word.tag[:2] == "VB" or _takes_object(word, after)
        return _get_lexical_tense(word, before) if is_verb else None
    forms = get_verb_forms(word.text)
    if (
        before.text
        or "VB" in forms
        or not (word.tag in ("VBD", "VBZ") or _takes_object(word, after))
    ):
        return None
    return "past" if "VBD" in forms else "present" if "VBZ" in forms else None


def _takes_object(word: TaggedWord, after: list[TaggedWord]) -> bool:
    return (
        bool(after)
        and after[0].tag in ("DT", "PRP", "PRP$", "JJ")
        and bool(get_verb_forms(word.text))
    )


def _is_verb(word: TaggedWord, before: TaggedWord, after: list[TaggedWord]) -> bool:
    if word.text == "'s":
        pronoun = before.text in _SINGULAR or before.text in ("there", "what", "")
        return pronoun or (bool(after) and after[0].tag in ("DT", "RB", "VBG", "IN"))
    if word.text in ("will", "can", "must", "may", "might", "am"):
        is_noun = before.tag in ("PRP$", "JJ", "CD", "POS") or before.text in ("a", "the", "at")
        is_auxiliary = bool(after) and after[0].text in ("be", "not", "have", "never")
        return is_auxiliary or (word.tag != "NNP" and not is_noun)
    return before.text not in ("to", "have", "having")


def _get_auxiliary_tense(word: TaggedWord, after: list[TaggedWord]) -> str:
    texts = [following.text for following in after]
    if word.text in _BE and "gonna" in texts[:3]:
        return "future"
    for index in range(min(3, len(texts) - 2)):
        if word.text in _BE and texts[index : index + 2] == ["going", "to"]:
            verb = after[index + 2]
            is_verb = verb.tag[:2] == "VB" or (verb.tag != "NNP" and verb.text not in _DESTINATIONS)
            return "future" if is_verb and "VB" in get_verb_forms(verb.text) else "present"
    if word.text == "'d" and after and after[0].tag in ("VBN", "VBD"):
        return "past"
    return _AUXILIARIES[word.text]


def _get_lexical_tense(word: TaggedWord, subject: TaggedWord) -> str | None:
    forms = get_verb_forms(word.text)
    singular = subject.text in _SINGULAR or subject.tag in ("NN", "NNP")
    if word.tag[:2] == "RB":
        return None
    if "VBD" in forms and (singular or "VBP" not in forms):
        return "past"
    if "VBZ" in forms:
        return "present" if singular else None
    return "present" if "VBP" in forms and not singular else None


@lru_cache(8)
def find_finite_verbs(text: str) -> list[FiniteVerb]:
    clauses = (
        clause
        for sentence in _split_sentences(tag_words(text))
        for clause, _ in _split_clauses(sentence)
    )
    return [verb for clause in clauses if (verb := _find_finite_verb(clause))]
