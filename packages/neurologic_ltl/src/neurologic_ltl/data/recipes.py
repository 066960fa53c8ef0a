"""The RecipeGPT prompt format."""

import re

STEPS_START = "<INSTR_START>"
STEP_SEPARATOR = "<NEXT_INSTR>"
STEPS_END = "<INSTR_END>"
RECIPEGPT_FILE_END = "<end-directions>"
"""Ends the steps in RecipeGPT's data files."""
MARKERS = (
    *("<RECIPE_START>", "<TITLE_START>", "<TITLE_END>"),
    *("<INGR_START>", "<NEXT_INGR>", "<INGR_END>"),
    *(STEPS_START, STEP_SEPARATOR, STEPS_END, "<RECIPE_END>"),
)
TOKEN_BUDGET = 256

_MARKER = re.compile("|".join(MARKERS))


def is_recipe_prompt(text: str) -> bool:
    return STEPS_START in text


def format_prompt(title: str, ingredients: list[str]) -> str:
    ingredient_list = "".join(f" {name} <NEXT_INGR>" for name in ingredients)
    return (
        f"<RECIPE_START> <TITLE_START>{' '.join(title.lower().split())} <TITLE_END> "
        f"<INGR_START>{ingredient_list}  <INGR_END> {STEPS_START}"
    )


def extract_steps(text: str) -> str:
    """Return the steps without markers. A text without markers only has its spaces normalized."""
    steps = text.rpartition(STEPS_START)[2].partition(STEPS_END)[0].replace(RECIPEGPT_FILE_END, "")
    return " ".join(_MARKER.sub(" ", steps).split())
