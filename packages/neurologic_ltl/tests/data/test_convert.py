import json
from collections import Counter

import pytest

from neurologic_ltl import InputError, parse, satisfies
from neurologic_ltl.data.convert import convert_dataset
from neurologic_ltl.data.ingredients import order_by_mention

PROMPT = (
    "<RECIPE_START> <TITLE_START>plain rice <TITLE_END> <INGR_START> olive oil <NEXT_INGR> rice "
    "<NEXT_INGR> salt <NEXT_INGR> saffron <NEXT_INGR>  <INGR_END> <INSTR_START>"
)
NAMES = ["salt", "saffron", "rice", "olive oil"]
STEPS = ["Heat the olive oil.", "Boil the rice with salt."]


@pytest.fixture(params=["recipes", "recipe1m", "recipegpt"])
def recipe_dataset(request, tmp_path, write_file):
    if request.param == "recipes":
        lines = ["1 tsp salt", "a pinch of saffron", "2 cups rice, rinsed", "2 tbsp olive oil"]
        record = {"title": "Plain Rice", "ingredients": lines, "instructions": STEPS}
        return "recipes", write_file("r.jsonl", json.dumps(record))
    if request.param == "recipe1m":
        layer = {"id": "7", "title": "Plain Rice", "instructions": [{"text": s} for s in STEPS]}
        names = [{"text": name} for name in (*NAMES, "heat")]
        write_file("layer1.json", "\ufeff" + json.dumps([layer]))
        detected = {"id": "7", "ingredients": names, "valid": [True] * 4 + [False]}
        write_file("det_ingrs.json", json.dumps([detected]))
    else:
        ingredients = f"<start-ingredients>{'$'.join(NAMES)}$ <end-ingredients>"
        write_file(
            "X/1d.txt",
            f"<start-title>plain rice <end-title> {ingredients} <start-directions>",
        )
        write_file("y/1d.txt", " ".join(STEPS) + " <end-directions>")
    return request.param, tmp_path


@pytest.mark.parametrize(
    ("constraint_type", "constraint"),
    [
        ("none", ""),
        ("cnf", '"olive oil" & rice & salt'),
        ("until", '(!rice U "olive oil") & (!salt U rice) & salt'),
    ],
)
def test_recipes_are_ordered_by_first_mention(recipe_dataset, constraint_type, constraint):
    skip_counts = Counter()
    (example,) = convert_dataset(
        *recipe_dataset, constraint_type=constraint_type, skip_counts=skip_counts
    )
    assert (example.text, example.constraint) == (PROMPT, parse(constraint))
    assert example.references == (" <NEXT_INSTR> ".join(STEPS),)
    assert satisfies(example.references[0], example.constraint)
    assert sum(skip_counts.values()) == 1


def test_ingredient_name_excludes_remarks():
    line = "2 tbsp. soft cheese. Gruyère works"
    assert order_by_mention([line], "It works hot. Add the cheese.") == (["cheese"], [])


def test_commongen_merges_references_of_equal_concept_sets(write_file):
    concepts = write_file("src.txt", "owl fly\nowl fly\ndog run\n")
    sentences = write_file("tgt.txt", "An owl flew.\nOwls fly.\nDogs ran.\n")
    first, second = convert_dataset("commongen", concepts, references=sentences)
    assert (first.text, first.references) == ("owl fly =", ("An owl flew.", "Owls fly."))
    assert satisfies("Dogs ran.", second.constraint)
    official = write_file("a.jsonl", '{"concept_set": "dog_N#run_V", "scene": ["Dogs ran."]}')
    assert list(convert_dataset("commongen", official)) == [second]


def test_pairs_are_ordered_by_their_reference_and_keep_their_bans(write_file):
    pairs = write_file("in.txt", "x <INSTR_START> = rice, then salt. <end-directions>")
    clauses = write_file("c.json", '[["salt"], ["rice"], [["ham", false]]]')
    (example,) = convert_dataset("pairs", pairs, constraint_type="until", constraints=clauses)
    assert example.references == ("rice, then salt.",)
    texts = ["rice salt", "salt rice", "rice salt ham"]
    assert [satisfies(text, example.constraint) for text in texts] == [True, False, False]
    with pytest.raises(InputError, match="needs --constraints"):
        list(convert_dataset("pairs", pairs, constraint_type="until"))
