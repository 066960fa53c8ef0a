import random

import pytest

from neurologic_ltl import InputError, SearchConfig, Term, satisfies
from neurologic_ltl.logic.terms import build_bans, build_requirement, find_renderings


@pytest.mark.parametrize(
    ("target", "accepted", "rejected"),
    [
        ("Unfall", ["des Unfalls", "Unfälle", "Unfällen", "Verkehrsunfall", "UNFALL"], ["Fall"]),
        ("Seite", ["Seiten", "Seitenlinie", "Rückseite"], ["seit", "beiseite"]),
        ("Stern", ["Sterne", "Hollywood-Stern"], ["gestern", "Gestern", "Ostern"]),
        ("Afrika", ["Südafrika", "Afrikas"], ["Paprika"]),
        ("Reise", ["Reisen"], ["Preise", "Kreise"]),
        ("Amt", ["Amtes", "Ämter"], ["gesamt", "Amtsgericht"]),
        ("IS", ["der IS", "IS-Miliz"], ["ist", "is", "ISIS"]),
        ("riechen", ["riecht", "rieche"], ["Grieche"]),
        ("Nationale Front", ["der Nationalen  Front"], ["Front", "Nationale Liga"]),
        ("книга", ["книги", "книгой"], ["князь"]),
        ("ev", ["evde", "evler"], ["dev"]),
        ("talo", ["talossa"], ["tila"]),
        ("gatto", ["gatti"], ["fatto"]),
        ("학교", ["학교에서는"], ["학생"]),
        ("学校", ["我在学校里"], ["学生"]),
        ("26", ["am 26."], ["26,5", "260"]),
        ("C++", ["in C++."], ["C"]),
    ],
)
def test_accepts_inflected_forms_only(target, accepted, rejected):
    term = Term("source", target)
    assert [text for text in accepted if not find_renderings(term, text)] == []
    assert [text for text in rejected if find_renderings(term, text)] == []


def test_without_inflect_only_the_listed_form_counts():
    matches = find_renderings(Term("a", "Unfall", inflect=False), "Unfalls, unfall, Unfall")
    assert [match.start for match in matches] == [17]


def test_a_rendering_spans_the_whole_word():
    (match,) = find_renderings(Term("crash", "Absturz", ["Unfall"]), "Zwei Unfälle.")
    assert (match.phrase, match.start, match.end) == ("Unfall", 5, 12)


@pytest.mark.parametrize("settings", [{}, {"inflect": True}, {"case_sensitive": True}])
def test_a_text_that_satisfies_the_requirement_has_a_rendering(settings):
    generator = random.Random(0)
    words = (
        "go went Go Amt Ämter amt Unfall unfalls Unfälle Bahnunfall US us 26 26.5 é e\u0301".split()
    )
    config = SearchConfig(**settings)
    satisfied_count = 0
    for _ in range(60):
        term = Term("source", generator.choice(words), inflect=generator.random() < 0.8)
        draft, text = (" ".join(generator.sample(words, 4)) for _ in range(2))
        formula = str(build_requirement([term], draft, config))
        assert satisfies(draft, formula, **settings) == bool(find_renderings(term, draft, config))
        if satisfies(text, formula, **settings):
            satisfied_count += 1
            assert find_renderings(term, text, config), (term, text)
    assert satisfied_count > 10


def test_a_ban_spares_the_occurrence_inside_a_target():
    formula = str(build_bans([Term("flash drive", "USB-Stick", forbidden=["Stick", "Pen"])]))
    assert satisfies("Ein USB-Stick im Pendel", formula)
    assert not satisfies("Ein USB-Stick und zwei Sticks", formula)
    assert not satisfies("Ein USB-Stick und ein Pen", formula)


@pytest.mark.parametrize("arguments", [("a", "?"), ("a", 1), ("", "b"), ("a", "b", (), "B")])
def test_refuses_an_invalid_term(arguments):
    with pytest.raises(InputError):
        Term(*arguments)
