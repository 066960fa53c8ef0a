from itertools import islice, product

import pytest

from neurologic_ltl import FormulaError, InputError, parse, satisfies
from neurologic_ltl.logic.clauses import accepts_text, build_match_rules, compile_clauses
from neurologic_ltl.logic.inflection import inflect_formula
from neurologic_ltl.logic.matching import Match, find_matches
from neurologic_ltl.logic.parser import parse_constraint


@pytest.mark.parametrize(
    ("constraint", "accepted", "rejected"),
    [
        ("snow", ["Snow!", "the snow-plough", "snow's"], ["snowmobile", "", "snow2"]),
        ("!cat", ["catalog", "bobcat", ""], ["Cat", "cat.", "a CAT's"]),
        ('"one two one three"', ["one two one two one three"], ["one two one two three"]),
        ('"a b c d" | "b c e"', ["a b c e"], ["a b c"]),
        ("(fox | hen) & hen", ["fox hen", "hen"], ["fox"]),
        ("!fox | hen", ["", "fox hen", "owl"], ["fox"]),
        ("naïve", ["NAÏVE", "nai\u0308ve"], ["naive", "naïvely"]),
        ("北京", ["我爱北京天安门", "in北京"], ["北 京", "北"]),
        ("cafe", ["cafe"], ["cafe\u0301"]),
        ("!stir U cheese", ["cheese, then stir"], ["stir cheese", "milk"]),
        ('!oil U "olive oil"', ["olive oil"], ["oil, olive oil"]),
        ("!stir W cheese", ["milk", "cheese stir"], ["stir cheese"]),
        ("a before b", ["a b", "a b a"], ["b a b", "a"]),
        ("a before b before c", ["a b c"], ["a c b", "a b"]),
        ("X a", ["b a"], ["a", "a b", ""]),
        ("G(a -> X b)", ["a b a b", "c"], ["a b a", "a c"]),
        ("F(end & !X(x | !x))", ["the end."], ["end it"]),
        ("(!a U c) | (!b U c)", ["a c"], ["a b c"]),
        ("(!a U b) | !a", ["c", "b a"], ["a b"]),
        ("a -> b", ["c", "b a"], ["a"]),
        ('"well, no"', ["Well,\n no"], ["well no", "well; no"]),
        ('"(hi)" & "C++"', ["(hi) c++."], ["hi c++", "(hi) c+"]),
        ("don't", ["Don't"], ["don t", "dont"]),
        ('"U" & "before"', ["before u"], ["before"]),
        ("count & words", ["count words"], ["count"]),
        ('!"it\'s"', ["its"], ["It’s", "it's"]),
        ('"“no”"', ['"No"', "“no”"], ["no", "'no'"]),
        ("!izmir", ["izmirli"], ["İzmir", "IZMIR"]),
        ("ışık", ["IŞIK", "Işık"], ["isik"]),
        ('"$19"', ["$19.", "$19, or"], ["$19.99", "$19,000", "$190"]),
        ('"3.5"', ["v 3.5."], ["3.5.2", "1.3.5", "3.55"]),
        (
            '"https://example.org/docs"',
            ["See https://example.org/docs.", "(https://example.org/docs/)"],
            [
                "https://example.org/docs/how-to",
                "https://example.org/docs?a",
                "xhttps://example.org/docs",
            ],
        ),
        ('"sam@example.org"', ["sam@example.org."], ["a.sam@example.org", "sam@example.org.uk"]),
        ('"🎂"', ["🎂", "a🎂b"], ["🎉", ""]),
        ('!"..."', ["a.."], ["a...b"]),
        ('exact("eBay") & cat', ["eBay CAT"], ["EBay cat", "ebay cat"]),
        ("prefix(delv)", ["Delving", "delv"], ["undelved"]),
        ("prefix(학교)", ["학교에서"], ["대학교"]),
        ("substring(cat)", ["bobCATs"], ["c at"]),
        ('substring("a  b")', ["a  b"], ["a b"]),
        ('count("ha ha") == 2', ["ha ha ha"], ["ha ha", "ha ha ha ha"]),
        ("count(a | b) != 1", ["", "a b"], ["a", "b"]),
        ('count(substring(",")) < 2', ["a, b"], ["a,, b"]),
        ('starts("dear sam")', [' "Dear Sam, hi'], ["Oh dear Sam", "Dear Sammy"]),
        ('ends("see you soon")', ['Well, see you soon!"\n'], ["see you soon, Sam", "see you"]),
        ("words() == 3", ["it's fine", "北京 a"], ["a b", "a b c d"]),
        (
            "sentences() == 2",
            ['"Go!" He went', "Dr. J. Li came. OK.", "好。好", "It's. So"],
            ["It is 3.5 m.", "Go!He", "No. ", "1. Mix"],
        ),
        ("paragraphs() == 2", ["a\n\nb", "\n\na\r\n \r\n\nb\n\n"], ["a\nb", "a\n-\nb"]),
    ],
)
def test_formula_semantics(constraint, accepted, rejected):
    assert [text for text in accepted + rejected if satisfies(text, constraint)] == accepted


def test_a_check_that_is_too_complex_is_refused():
    with pytest.raises(InputError, match="too complex"):
        satisfies("oak", "".join(f"w{i} before (" for i in range(30)) + "a" + ")" * 30)


def test_a_disjunction_of_many_clauses_is_checked():
    formula = "oak | " + " & ".join(f"(a{i} | !b{i})" for i in range(12))
    assert [satisfies(text, formula) for text in ("oak b3", "a3 b3", "b3")] == [True, True, False]


def test_lists_apply_in_addition_to_the_formula():
    assert not satisfies("a Hot  dog", "dog", banned=["cat", "hot dog"])
    assert not satisfies("two mice", "", banned="mouse", inflect=True)
    assert satisfies("A dog, in New York!", "dog", allowed=["a", "in", "new york"])
    assert not satisfies("A new dog", "dog", allowed=["a", "new york"])
    assert not satisfies("A cat", "!dog | count(cat) <= 1", allowed=["a"])


def test_large_lists_have_automata_of_linear_size():
    words = ["".join(letters) for letters in islice(product("bcdfghjklm", repeat=5), 0, None, 10)]
    banned = " & ".join(f"!{word}" for word in words)
    for formula, rules, word_count in (
        (banned, {}, 10_000),
        ("", {"banned": words}, 10_000),
        (" | ".join(words[:1500]), {}, 1500),
    ):
        (leaf,) = compile_clauses(parse(formula), build_match_rules(**rules)).children
        assert len(leaf.dfa.table) < 6 * word_count
        assert accepts_text(leaf, f"a {words[1499]}.") != accepts_text(leaf, f"a {words[1499]}s.")


def test_case_sensitive_matching():
    assert satisfies("cat", "cat & !Cat", case_sensitive=True)


@pytest.mark.parametrize(
    ("source", "parenthesized"),
    [
        ("a | b & c -> d -> e", "(a | (b & c)) -> (d -> e)"),
        ("!a U b & F c W d", "((!a) U b) & ((F c) W d)"),
        ("a U b U c", "a U (b U c)"),
        ("X !a before b | c", "((X(!a)) before b) | c"),
    ],
)
def test_precedence(source, parenthesized):
    assert parse(source) == parse(parenthesized) == parse(str(parse(source)))


@pytest.mark.parametrize(
    ("source", "column", "cause"),
    [
        ('a & ""', 5, "empty phrase"),
        ("a & (b | c", 11, 'expected "\\)"'),
        ("a b", 3, "expected an operator"),
        ("a && b", 4, "expected a word"),
        ('a & "b', 5, "never closed"),
        ("a, b", 2, "unexpected ','"),
        ("a)", 2, "closes nothing"),
        ("before", 1, "in quotes"),
        ('F "..."', 1, "only phrases with a word"),
        ('F "\u02bc"', 1, "only phrases with a word"),
        ("a & G count(b) > 1", 5, "only phrases with a word"),
        ("X starts(a)", 1, "only phrases with a word"),
        ("a U substring(b)", 1, "only phrases with a word"),
        ("count(a)", 9, "expected a comparison"),
        ("count(a) = 2", 10, "write =="),
        ("count(a) < b", 12, "whole number"),
        ("count(a) < 1001", 1, "1000"),
        ("words() < 100001", 1, "100000"),
        ("count(a & b) > 1", 1, "takes a phrase"),
        ("ends(substring(a))", 1, "takes a phrase"),
        ("words(a) > 1", 7, "no argument"),
        ("(" * 100 + "a", 42, "nested"),
    ],
)
def test_syntax_error_reports_its_column(source, column, cause):
    with pytest.raises(FormulaError, match=cause) as error_info:
        parse(source)
    assert error_info.value.column == column


def test_both_json_formats():
    assert parse_constraint([["owl", "owls"], ["fly"]]) == parse("(owl | owls) & fly")
    extension = [[["rice", True]], [["ham", False]], [["serve", "boil"]]]
    assert parse_constraint(extension) == parse("rice & !ham & (!serve U boil)")
    assert parse_constraint([]) == parse("")
    for invalid_clauses in ([[]], ["owl"], [[["owl", 1.5]]], [[""]]):
        with pytest.raises(InputError):
            parse_constraint(invalid_clauses)


def test_inflection_applies_to_negated_phrases():
    formula = inflect_formula(parse('throw & "hot dog" & !mouse'))
    assert satisfies("she threw hot dogs", formula)
    assert not satisfies("she threw hot dogs at mice", formula)


def test_matches_overlap_and_keep_offsets():
    matches = find_matches(["ha ha", "ho!"], "Ha  ha ha ho!")
    assert matches == [Match("ha ha", 0, 6), Match("ha ha", 4, 9), Match("ho!", 10, 13)]
