"""Plugin files, lookup by name, and keywords."""

import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from promptgating import InputError, load_plugins, save_plugins
from promptgating.plugins.keywords import (
    find_keyword_candidates,
    find_missing_keywords,
    sample_keywords,
)
from promptgating.plugins.library import Library


def test_a_bundle_round_trips_its_plugins(bart, tmp_path, capsys, run_command):
    base = bart.create_plugin("base", "base", "all")
    base_field = {"base": (base.name, base.identity)}
    good = bart.create_plugin("good", "mood", "good", **base_field)
    words = bart.create_plugin("k", "keywords", **base_field)
    for plugin in (good, words):
        save_plugins([base, plugin], tmp_path / f"{plugin.name}.safetensors")
    bundle = tmp_path / "all" / "bundle.safetensors"
    run_command(
        "merge", "good", tmp_path / "k.safetensors", "--library", tmp_path, "--output", bundle
    )
    assert {p.identity for p in load_plugins(bundle)} == {p.identity for p in (base, good, words)}
    selected = Library(bundle).select_plugins(["GOOD"], {"keywords": ["tea"]})
    assert sorted(plugin.name for plugin in selected) == ["base", "good", "k"]
    run_command("inspect", "good", "--library", bundle, "--json")
    record = json.loads(capsys.readouterr().out)
    assert (record["aspect"], record["text"], record["backbone"]) == (
        "mood",
        "the good",
        bart.directory,
    )
    with pytest.raises(InputError, match="already exists"):
        save_plugins([good], bundle)
    with pytest.raises(InputError, match="requires the exact plugin base"):
        Library([good, bart.create_plugin("other", "base", "all")]).select_plugins(["good"], {})


def test_damaged_and_foreign_files_are_refused(bart, tmp_path):
    path = tmp_path / "a.safetensors"
    plugin = bart.create_plugin("good", "mood", "good")
    save_plugins([plugin], path)
    content = path.read_bytes()
    path.write_bytes(content.replace(b'version\\": 1', b'version\\": 9'))
    with pytest.raises(InputError, match="newer steertext"):
        load_plugins(path)
    incomplete = replace(plugin, weights={k: v for k, v in plugin.weights.items() if k != "gates"})
    for write_file in (
        lambda: path.write_bytes(content[:-9]),
        lambda: save_file({"x": torch.zeros(1)}, path),
        lambda: save_plugins([incomplete], path, overwrite=True),
    ):
        write_file()
        with pytest.raises(InputError, match="damaged, or is no plugin"):
            load_plugins(path)


def test_sampled_keywords_are_words_of_the_text_in_order():
    rng = random.Random(0)
    parts = [
        "The",
        "the",
        "food.",
        "don't",
        "ice-cream",
        "Café",
        "(hot)",
        "a",
        "I",
        "好吃",
        "tea,",
        "42",
    ]
    for _ in range(300):
        text = " ".join(rng.choices(parts, k=rng.randrange(7)))
        words = find_keyword_candidates(text)
        selected = sample_keywords(words, rng)
        assert bool(selected) == bool(words) and len(selected) <= 3
        assert not find_missing_keywords(selected, text) and selected == [
            w for w in words if w in selected
        ]
        assert set(words) <= {"food", "ice-cream", "Café", "hot", "好吃", "tea", "42"}
    assert find_missing_keywords(["cat", "CAFE\u0301", "food"], "Cats, café food.") == ["cat"]
