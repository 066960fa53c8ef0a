"""Readers for Recipe1M+, RecipeGPT's files and tables of recipes."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from neurologic_ltl.data.ingredients import order_by_mention
from neurologic_ltl.data.inputs import Example
from neurologic_ltl.data.recipes import RECIPEGPT_FILE_END, STEP_SEPARATOR, format_prompt
from steertext_shared.errors import InputError
from steertext_shared.io.files import Line, read_lines, with_line_context
from steertext_shared.io.json_stream import stream_json_items
from steertext_shared.io.records import ReadOptions, Schema, read_records


@dataclass(frozen=True)
class Recipe:
    title: str
    ingredients: list[str]
    steps: list[str]


def build_recipe_examples(
    recipes: Iterable[Recipe], skip_counts: Counter[str]
) -> Iterator[Example]:
    """The concepts are the ingredients that the steps mention, in order of first mention."""
    for recipe in recipes:
        if not recipe.steps or not recipe.ingredients:
            skip_counts["recipes without ingredients or instructions skipped"] += 1
            continue
        mentioned, unmentioned = order_by_mention(recipe.ingredients, " ".join(recipe.steps))
        skip_counts["ingredients in the prompt only, since no step mentions them"] += len(
            unmentioned
        )
        yield Example(
            format_prompt(recipe.title, mentioned + unmentioned),
            references=(f" {STEP_SEPARATOR} ".join(recipe.steps),),
            concepts=tuple((name,) for name in mentioned),
        )


def read_recipe_rows(path: Path, options: ReadOptions) -> Iterator[Recipe]:
    """`options.column` names the key of the title."""
    for record in read_records(path, Schema(("title",), ("ingredients", "instructions")), options):
        fields = record.fields | {"title": record.text}
        with with_line_context(record.line):
            recipe = _parse_recipe(fields)
        yield recipe


def read_recipe1m(directory: Path, partition: str | None, encoding: str) -> Iterator[Recipe]:
    """Join `layer1.json` with `det_ingrs.json`. Both are streamed, and the join is on disk."""
    recipes_path = _find_file(directory, "layer1.json")
    ingredients_path = _find_file(directory, "det_ingrs.json")
    with closing(sqlite3.connect("")) as database:
        database.execute("create table ingredients (id text primary key, names text)")
        database.executemany(
            "insert or replace into ingredients values (?, ?)",
            _read_valid_ingredients(ingredients_path, encoding),
        )
        for line, fields in _stream_objects(recipes_path, encoding):
            if partition not in (None, fields.get("partition")):
                continue
            query = "select names from ingredients where id = ?"
            row = database.execute(query, [str(fields.get("id"))]).fetchone()
            if row is None:
                raise line.build_error(f"its id is not in {ingredients_path}")
            with with_line_context(line):
                recipe = _parse_recipe(fields | {"ingredients": json.loads(row[0])})
            yield recipe


def read_recipegpt(directory: Path, encoding: str) -> Iterator[Recipe]:
    """Read the pairs `X/<n>d.txt` and `y/<n>d.txt`, in the order of n."""
    source_directory = _find_file(directory, "X")
    target_directory = _find_file(directory, "y")
    paths = [path for path in source_directory.iterdir() if path.name.lower().endswith("d.txt")]
    for path in sorted(paths, key=lambda path: (len(path.name), path.name)):
        source, target = (
            " ".join(line.text for line in read_lines(file, encoding=encoding))
            for file in (path, target_directory / path.name)
        )
        title = regex.search(r"<start-title>(.*?)<end-title>", source)
        ingredients = regex.search(r"<start-ingredients>(.*?)<end-ingredients>", source)
        if not title or not ingredients:
            raise InputError(f"{path} needs a <start-title> and a <start-ingredients> field")
        steps = regex.split(r"(?<=\.)\s+", target.partition(RECIPEGPT_FILE_END)[0])
        yield Recipe(title[1], _parse_strings(ingredients[1].split("$")), _parse_strings(steps))


def _find_file(directory: Path, name: str) -> Path:
    """Ignore letter case and a `.gz` suffix."""
    for path in sorted(directory.glob("*")):
        if path.name.lower().removesuffix(".gz") == name.lower():
            return path
    raise InputError(f"{directory} has no {name}; pass the directory that contains it")


def _stream_objects(path: Path, encoding: str) -> Iterator[tuple[Line, dict[str, Any]]]:
    for number, item in enumerate(stream_json_items(path, "item", encoding=encoding), start=1):
        line = Line(path, number, "", unit="recipe")
        if not isinstance(item, dict):
            raise line.build_error("expected a JSON object")
        yield line, item


def _read_valid_ingredients(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Yield each recipe's id, and its valid ingredients as JSON."""
    for line, fields in _stream_objects(path, encoding):
        try:
            pairs = zip(fields["ingredients"], fields["valid"], strict=True)
            yield str(fields["id"]), json.dumps([name for name, is_valid in pairs if is_valid])
        except KeyError, TypeError, ValueError:
            raise line.build_error(
                'needs "id", and "ingredients" and "valid" of equal length'
            ) from None


def _parse_recipe(fields: dict[str, Any]) -> Recipe:
    if not isinstance(title := fields.get("title"), str):
        raise InputError('a recipe needs "title", a string')
    ingredients = _parse_strings(fields.get("ingredients"))
    return Recipe(title, ingredients, _parse_strings(fields.get("instructions")))


def _parse_strings(items: object) -> list[str]:
    """Accept a list of strings or of `{"text": ...}`, or lines of text. Drop blank items."""
    if isinstance(items, str):
        items = items.splitlines()
    if isinstance(items, list):
        texts: list[Any] = [item.get("text") if isinstance(item, dict) else item for item in items]
        if all(isinstance(text, str) for text in texts):
            return [" ".join(text.split()) for text in texts if text.strip()]
    raise InputError('a recipe needs "ingredients" and "instructions", each a list of strings')
