"""Converts simple English statements to another tense. Corpora have few future sentences."""

import re

from promptgating.data.tense import detect_tense, find_finite_verbs, get_verb_forms, tag_words

_TENSE_DEPENDENT = re.compile(
    r"(?i)\?|\b(ago|yesterday|last|recently|used|already|ever|been|got|just|now|\d{4})\b"
)
_ADVERB = re.compile(r"(?i)\b(?:never|always|also|really|still|even|\w{3,}ly) $")
_VERB = re.compile(r"(['’]?\w+?)(n['’]t| not)?\b")
_CONTRACTED = {"s": "be", "m": "be", "re": "be", "ve": "have"}
_PLURAL = frozenset("are were 're you we they these those and".split())


def convert_tense(sentence: str, tense: str) -> str | None:
    """Return `None` unless `sentence` has a subject and exactly one past or present verb."""
    from lemminflect import getAllLemmas

    verbs = find_finite_verbs(sentence)
    if len(verbs) != 1 or verbs[0].tense not in {"past", "present"} - {tense}:
        return None
    if _TENSE_DEPENDENT.search(sentence) or not (verb := _VERB.match(sentence, verbs[0].offset)):
        return None
    word = verb[1].lower().replace("’", "'")
    before = sentence[: verb.start()]
    if word[0] == "'":
        lemma = _CONTRACTED.get(word[1:])
    else:
        lemma = getAllLemmas(word, "VERB").get("VERB", [None])[0]
    subject = _ADVERB.sub("", before)
    following = tag_words(sentence[verb.end() :])[:1]
    complement_tag = {"'s": "VBN", "do": "VB", "does": "VB", "did": "VB"}.get(word)
    is_auxiliary = following and complement_tag in get_verb_forms(following[0].text)
    negation = "not" if verb[2] else ""
    if not lemma or not subject.strip() or (is_auxiliary and not negation):
        return None
    adverb = before[len(subject) :]
    if tense == "future":
        group = ["will", negation, adverb, "" if lemma == "do" and negation else lemma]
    else:
        group = [adverb, _inflect_verb(lemma, tense, subject, word), negation]
    converted = " ".join(filter(None, map(str.strip, [subject, *group]))) + sentence[verb.end() :]
    return converted if detect_tense(converted) == tense else None


def _inflect_verb(lemma: str, tense: str, subject: str, original_verb: str) -> str:
    from lemminflect import getInflection

    words = tag_words(subject)
    first_person = words[-1].text == "i"
    plural = original_verb in _PLURAL or (
        lemma != "be" and (words[-1].tag == "NNS" or any(w.text in _PLURAL for w in words[-2:]))
    )
    if lemma == "be":
        forms = ("were", "was") if tense == "past" else ("are", "am" if first_person else "is")
        return forms[not plural]
    tag = "VBD" if tense == "past" else "VBP" if plural or first_person else "VBZ"
    return str(getInflection(lemma, tag)[0])
