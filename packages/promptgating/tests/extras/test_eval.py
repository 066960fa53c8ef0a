"""Needs the `eval` extra."""

import json
import re
from collections import Counter
from unittest import mock

import pytest

import promptgating
from promptgating import (
    Example,
    GenerateConfig,
    Generator,
    InputError,
    Result,
    TranslateConfig,
    save_plugins,
)
from promptgating.evaluation.metrics import compute_distinct_n
from promptgating.evaluation.trials import build_generation_trials

EXAMPLES = [Example("The soup was hot."), Example("We love the garden and the terrace.")]


def create_plugins(bart, gates=True):
    tenses = [
        bart.create_plugin(tense, "tense", tense, gates=gates) for tense in ("past", "future")
    ]
    return [*tenses, bart.create_plugin("words", "keywords", gates=gates)]


def patch_stream(generator, text_fn):
    def stream(requests, **_):
        return (Result(text_fn(r), "", (), (), (), 0.0, "end") for r in requests)

    return mock.patch.object(generator, "stream", stream)


def test_values_and_openings_are_balanced(bart):
    trials = build_generation_trials(
        create_plugins(bart), EXAMPLES, ["A", "B", "C"], 10, GenerateConfig()
    )
    sizes = {("keywords",): 12, ("tense",): 12, ("keywords", "tense"): 12}
    assert Counter(trial.aspects for trial in trials) == sizes
    condition_counts = Counter(
        (t.request.text, t.expected_values["tense"]) for t in trials if t.aspects == ("tense",)
    )
    assert set(condition_counts.values()) == {2}
    assert {word for trial in trials for word in trial.keywords} <= {"soup", "garden", "terrace"}


def test_known_texts_get_known_scores(bart):
    generator = Generator.from_pretrained(library=create_plugins(bart), device="cpu")
    examples = [Example("x", {"keywords": ["soup", "tea"]})]
    with patch_stream(generator, lambda r: "It was soup." if len(r.plugins) > 1 else "Tea, soup."):
        scores = promptgating.evaluate(generator, examples=examples, samples=4, fluency_model=None)
    assert [(row["accuracy"], row["all_met"]) for row in scores["sets"]] == [
        ({"keywords": 100}, 100),
        ({"tense": 0}, 0),
        ({"keywords": 50, "tense": 50}, 0),
    ]
    assert scores["accuracy_lost"] == 0
    assert (compute_distinct_n(["a b a b", "A b"], 1), compute_distinct_n(["a b a b", ""], 2)) == (
        100 / 3,
        50,
    )


def test_keywords_in_the_opening_are_not_counted(bart):
    generator = Generator.from_pretrained(
        library=bart.create_plugin("words", "keywords"), device="cpu"
    )
    result = Result("The soup was tea.", "The soup", (), (), (), 0.0, "end")
    examples = [Example("x", {"keywords": ["soup", "tea"]})]
    with mock.patch.object(generator, "stream", return_value=[result]):
        scores = promptgating.evaluate(
            generator, examples=examples, openings=["The soup"], samples=1, fluency_model=None
        )
    assert scores["sets"][0]["accuracy"] == {"keywords": 50}


@pytest.mark.parametrize("keywords", ["soup", ["soup"]])
def test_translations_are_checked_for_constraints_they_were_not_given(bart, keywords):
    plugins = [
        bart.create_plugin("de", "source"),
        bart.create_plugin("words", "keywords"),
        bart.create_plugin("t", "tense"),
    ]
    generator = Generator.from_pretrained(library=plugins, device="cpu")
    example = Example("The soup was very hot.", {"source": "heiß", "keywords": keywords})
    with patch_stream(
        generator, lambda r: example.text if r.keywords else "The broth was very hot."
    ):
        sets = promptgating.evaluate(generator, examples=[example], fluency_model=None)["sets"]
    actual = {row["aspects"]: (row["accuracy"], row["bleu"] == 100) for row in sets}
    assert actual[()] == ({"keywords": 0, "tense": 100}, False)
    assert actual["keywords", "tense"] == ({"keywords": 100, "tense": 100}, True)
    assert actual["another tense",] == ({"tense": 0}, False)


@pytest.mark.parametrize(
    ("aspect", "arguments", "message"),
    [
        ("source", {"samples": 5}, "do not apply to translation"),
        ("source", {"config": GenerateConfig(max_new_tokens=5)}, "do not apply to translation"),
        ("keywords", {"search": TranslateConfig(beam_size=2)}, "require a source plugin"),
        ("keywords", {"config": GenerateConfig(num=2)}, "each trial has one result"),
        ("keywords", {"openings": "The soup"}, "list of strings"),
    ],
)
def test_inapplicable_arguments_are_refused(bart, aspect, arguments, message):
    generator = Generator.from_pretrained(library=bart.create_plugin("a", aspect), device="cpu")
    with pytest.raises(InputError, match=message):
        promptgating.evaluate(generator, examples=EXAMPLES, **arguments)


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("openings.csv", 'id,text\n1,"Café, then"\n', []),
        ("openings.jsonl", '{"opening": "Café, then"}\n', []),
        ("openings.txt", "id\tstart\n1\tCafé, then\n", ["--input-format=tsv", "--column=start"]),
    ],
)
def test_openings_are_read_as_records(bart, tmp_path, name, content, flags, run_command):
    save_plugins(create_plugins(bart)[:1], tmp_path / "past.safetensors")
    (tmp_path / name).write_text(content, "cp1252")
    arguments = ["evaluate", f"--library={tmp_path}", f"--openings={tmp_path / name}", *flags]
    arguments += ["--encoding=cp1252", "--samples=1", "--max-new-tokens=2", "--fluency-model=none"]
    run_command(*arguments, f"--texts={tmp_path / 'texts'}")
    assert json.loads((tmp_path / "texts").read_bytes())["opening"] == "Café, then"


def test_a_plugin_file_is_evaluated_with_its_own_base(bart, tmp_path):
    base = bart.create_plugin("base", "base", "all")
    path = tmp_path / "past.safetensors"
    save_plugins(
        [base, bart.create_plugin("past", "tense", "past", base=("base", base.identity))], path
    )
    scores = promptgating.evaluate(
        Generator.from_pretrained(bart.directory, device="cpu"),
        [path],
        openings=["the"],
        samples=1,
        config=GenerateConfig(max_new_tokens=2),
        fluency_model=None,
    )
    assert scores["sets"][0]["combinations"][0]["plugins"] == ("base", "past")


def test_an_aspect_needs_its_judge(bart):
    generator = Generator.from_pretrained(
        library=bart.create_plugin("thai", "cuisine", "thai"), device="cpu"
    )
    with pytest.raises(InputError, match="no classifier judges cuisine"):
        promptgating.evaluate(generator)
    with pytest.raises(InputError, match="has no label 'thai'"):
        promptgating.evaluate(generator, judges={"cuisine": bart.directory})


def test_the_command_compares_with_plugins_that_have_no_gates(bart, tmp_path, capsys, run_command):
    for name, gates in (("gated", True), ("plain", False)):
        save_plugins(create_plugins(bart, gates), tmp_path / f"{name}.safetensors")
    (tmp_path / "real.txt").write_text("The soup was hot.\n")

    def evaluate(ungated, *flags):
        arguments = [
            "evaluate",
            "--library",
            tmp_path / "gated.safetensors",
            "--input",
            tmp_path / "real.txt",
        ]
        arguments += [
            "--samples",
            1,
            "--max-new-tokens",
            3,
            "--fluency-model",
            "none",
            "--device",
            "cpu",
        ]
        arguments += ["--ungated", tmp_path / f"{ungated}.safetensors", *flags]
        run_command(*arguments)
        return capsys.readouterr().out

    scores = json.loads(
        evaluate("plain", "--json", "--plot", tmp_path / "a.png", "--texts", tmp_path / "t")
    )
    assert [row["count"] for row in scores["ungated"]["sets"]] == [15, 30, 30]
    assert len((tmp_path / "t").read_text().splitlines()) == 150
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "openings").write_text("The cat\n")
    table = evaluate("plain", "--openings", tmp_path / "openings", "--batch-size", 3)
    assert re.findall(r"keywords \+ tense +(\d+)", table) == ["2", "2"]
    with pytest.raises(InputError, match="no words without gates"):
        evaluate("gated")
