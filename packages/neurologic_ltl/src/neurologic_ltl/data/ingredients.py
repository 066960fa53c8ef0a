"""Finds the name that a recipe's instructions use for each ingredient."""

import regex

from neurologic_ltl.logic.inflection import inflect_word
from neurologic_ltl.logic.matching import Match, find_matches
from steertext_shared.tokenization.words import WORD

_QUANTITY_WORDS = frozenset(
    """a an of g kg ml l oz lb lbs tsp tbsp cup cups teaspoon teaspoons tablespoon tablespoons
    ounce ounces fluid pound pounds gram grams pint pints quart quarts gallon gallons liter liters
    pinch pinches dash dashes drop drops can cans jar jars package packages packet packets bottle
    bottles container containers envelope envelopes box bag bunch bunches head heads clove cloves
    stalk stalks sprig sprigs slice slices stick sticks cube cubes piece pieces inch inches loaf
    handful few some""".split()
)
# Modifiers and function words, which are not an ingredient name without a head noun.
_QUALIFIERS = _QUANTITY_WORDS - {"cloves"} | frozenset(
    """the to in on with from into about all more other extra large medium small big thin thick
    whole half halves fresh freshly dried dry ground chopped minced sliced diced shredded grated
    crushed melted softened beaten cooked uncooked prepared peeled frozen canned packed finely
    coarsely thinly hot cold warm boiling baking cooking light dark sweet soft heavy plain red
    green black white brown yellow golden skinless boneless lean mix mixed top low high
    be is are was it if you will would should as by at not""".split()
)
_REMARK = regex.compile(
    r"\([^()]*\)|\b(?:to taste|as needed|for|such as|plus|at room)\b.*" r"|(?<=\p{L}{5})\. .*"
)
_MAX_NAME_WORDS = 4


def order_by_mention(lines: list[str], instructions: str) -> tuple[list[str], list[str]]:
    """Return the mentioned ingredients' names by first mention, and the other names."""
    mentioned: dict[str, Match] = {}
    unmentioned = []
    for line in lines:
        names = _extract_names(line)
        matches = [match for name in names if (match := _find_first_mention(name, instructions))]
        mentioned |= {match.phrase: match for match in matches}
        if not matches:
            unmentioned.append(" and ".join(names) or line.strip().lower())
    names = sorted(mentioned, key=lambda name: (mentioned[name].start, mentioned[name].end))
    return names, unmentioned


def _extract_names(line: str) -> list[str]:
    """Remove quantities and remarks from `line`. "Salt and pepper" gives two names."""
    for part in _REMARK.sub(" ", line.lower()).split(","):
        names = [_strip_quantity(name) for name in regex.split(r"\s(?:and|or|&)\s", part)]
        if names := [name for name in names if set(WORD.findall(name)) - _QUALIFIERS]:
            return names
    return []


def _strip_quantity(name: str) -> str:
    words = list(WORD.finditer(name))
    for word in words:
        if word is words[-1] or not (word[0] in _QUANTITY_WORDS or word[0][0].isnumeric()):
            return " ".join(name[word.start() : words[-1].end()].split())
    return ""


def _find_first_mention(name: str, instructions: str) -> Match | None:
    """Find the longest word span of `name` in `instructions`, preferring a later last word."""
    words = list(WORD.finditer(name))
    for last in reversed(range(len(words))):
        if words[last][0] in _QUALIFIERS or not words[last][0].isalpha() or len(words[last][0]) < 2:
            continue
        for first in range(max(0, last + 1 - _MAX_NAME_WORDS), last + 1):
            stem = name[words[first].start() : words[last].start()]
            forms = [stem + form for form in inflect_word(words[last][0], ("NOUN",))]
            if matches := find_matches(forms, instructions):
                return matches[0]
    return None
