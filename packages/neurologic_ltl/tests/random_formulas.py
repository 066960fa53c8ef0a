"""Seeded generators of formulas, matching rules and texts."""

from neurologic_ltl.logic.formula import LENGTH_UNITS, Comparison, Operation, Phrase

from .reference import RELATIONS, find_words

PHRASES = [
    *"a b c ab Ab é 北 北京 1 $1 1.2 a.bc b's i b! (a 🎂 ,".split(),
    *("a b", "b a b", "a, b", "ab. c"),
]
PIECES = [
    *"a b A c é É 北 京 1 2 $ . . , ! ( ) 's ’s İ 🎂 。 .bc / e\u0301".split(),
    *(" a", " a", " b", " b", " c", " ab", " Ab", " ab.", " Dr", " 1", " ", " ", "\xa0"),
    *(", ", ". ", "\n", "\n\n"),
]
KINDS = ("phrase",) * 5 + ("exact", "prefix", "substring")


def build_random_text(rng, phrases=()):
    """About half of its pieces are from `phrases`, so that those occur often."""
    pieces = [space + phrase.text for phrase in phrases for space in ("", " ", " ")] or PIECES
    return "".join(rng.choice(rng.choice([PIECES, pieces])) for _ in range(rng.randint(0, 9)))


def build_random_rules(rng, texts=PHRASES):
    """Return keywords for `satisfies` and `SearchConfig`."""
    return {
        "case_sensitive": rng.random() < 0.2,
        "banned": rng.sample(texts, rng.choice([0, 0, 1, 2])),
        "allowed": rng.sample(texts, len(texts) // 2) if rng.random() < 0.25 else None,
    }


def build_random_operation(rng, operators, build_operand):
    operator = rng.choice(operators.split())
    return Operation(operator, tuple(build_operand() for _ in range(2 - (operator in "!FGX"))))


def build_temporal_formula(rng, texts, depth):
    if depth == 0 or rng.random() < 0.15:
        return Phrase(rng.choice(list(filter(find_words, texts))), rng.choice(KINDS[:-1]))
    return build_random_operation(
        rng, "! ! F G X & & | -> U W before", lambda: build_temporal_formula(rng, texts, depth - 1)
    )


def build_random_condition(rng, texts):
    function = rng.choice(["phrase", "phrase", "count", "count", "length", "starts", "ends"])
    relation = rng.choice([*RELATIONS, "=="])
    if function == "length":
        unit = rng.choice(LENGTH_UNITS)
        return Comparison(unit, (), relation, rng.randint(0, 7 if unit == "words" else 3))
    kind = rng.choice(KINDS if function in ("phrase", "count") else KINDS[:-1])
    phrases = tuple(Phrase(text, kind) for text in rng.sample(texts, rng.choice([1, 1, 1, 2])))
    operand = Operation("|", phrases) if phrases[1:] else phrases[0]
    if function == "count":
        return Comparison(function, (operand,), relation, rng.randint(0, 3))
    return operand if function == "phrase" else Operation(function, (operand,))


def build_random_formula(rng, texts=PHRASES, depth=2):
    """Return a Boolean combination of conditions and temporal formulas."""
    if depth and rng.random() < 0.85:
        return build_random_operation(
            rng, "! & & & | ->", lambda: build_random_formula(rng, texts, depth - 1)
        )
    if rng.random() < 0.35:
        return build_temporal_formula(rng, texts, rng.randint(1, 3))
    return build_random_condition(rng, texts)


def build_random_conjunction(rng, texts=PHRASES):
    """Return a conjunction without nesting, which the additive planner can usually plan."""
    first, second = map(Phrase, rng.sample(list(filter(find_words, texts)), 2))
    others = [Operation("!", (first,)), Operation("before", (first, second))]
    conditions = [build_random_condition(rng, texts) for _ in range(rng.randint(2, 3))]
    return Operation("&", (*conditions, *rng.sample(others, rng.randint(0, 1))))
