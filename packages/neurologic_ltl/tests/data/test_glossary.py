import pytest

from neurologic_ltl import Glossary, InputError, Term

TERMS = (Term("phone", "Handy", ("Telefon", "Smartphone"), ("Fon",)), Term("car", "Auto"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.csv",
            "source,target,variants,forbidden\nphone,Handy,Telefon | Smartphone,Fon\ncar,Auto,,",
        ),
        (
            "a.csv",
            "Terms\n\nSource;Target;Variants;Forbidden\n"
            'phone;Handy;"Telefon; Smartphone";Fon\ncar;Auto;;',
        ),
        (
            "a.txt",
            "source\ttarget\tforbidden\nphone\tHandy\t\ncar\tAuto\t\nPhone\tTelefon\tFon\nphone\tSmartphone\t",
        ),
        (
            "a.jsonl",
            '{"source": "phone", "target": "Handy", "variants": ["Telefon", "Smartphone"], '
            '"forbidden": "Fon"}\n{"source": "car", "target": "Auto"}',
        ),
    ],
)
def test_formats_give_equal_terms(write_file, name, content):
    assert Glossary.from_file(write_file(name, content)).terms == TERMS


def test_reads_the_inflect_column(write_file):
    path = write_file("terms.csv", "source,target,inflect\ncar,Auto,\nebay,eBay,FALSE")
    assert [term.inflect for term in Glossary.from_file(path).terms] == [True, False]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("en,de\ncar,Auto", '"source,target"'),
        ("source,german\ncar,Auto", 'no "target"'),
        ("source,target\ncar,", "2.*needs a source and a target"),
        ("source,target,forbiden\ncar,Auto,Wagen", 'did you mean "forbidden"'),
        ("source,target,forbidden\ncar,Auto,\ncar,Wagen,auto", "3.*both accepted and forbidden"),
        ('source,target,forbidden\ncar,Auto,"Wagen, Karre"', "separate renderings with"),
        ("source,target\ncar,Auto|Wagen", '2.*move all but one to "variants"'),
        ("source,target\ncar,Auto; Wagen", '2.*move all but one to "variants"'),
        ("source,target", "is empty"),
    ],
)
def test_names_the_problem(write_file, content, message):
    with pytest.raises(InputError, match=message):
        Glossary.from_file(write_file("terms.csv", content))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("An Election campaign, and a campaign", ["election campaign", "campaign"]),
        ("the target group leader", ["target group"]),
        ("a state of emergency exit", ["state of emergency"]),
        ("Give us two campaigns and batteries", ["campaign", "battery"]),
        ("US goods, good campaigners", ["US", "goods", "good"]),
        ("학교에서 学校里", ["학교", "学校"]),
        (".NET, C++ and C#", [".NET", "C++"]),
    ],
)
def test_finds_the_longest_terms(text, expected):
    sources = """campaign,election campaign,target,target group,emergency exit,state of emergency,
    US,battery,good,goods,학교,学校,.NET,C++""".split(",")
    glossary = Glossary(Term(source.strip(), "x") for source in sources)
    assert [occurrence.term.source for occurrence in glossary.find_terms(text)] == expected
