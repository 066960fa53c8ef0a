"""The built-in recipes, on tiny models and local copies of the hub's data sets."""

import json
from collections import Counter
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest

from tiny_models import interrupt_at
from xnlg import Generator, InputError, Request, Result
from xnlg.cli.recipe import read_recipe
from xnlg.pipeline.labeler import label_headlines, select_sentences

ANIMALS = {"en": ["cat", "dog", "fox"], "fr": ["chat", "chien", "renard"], "zh": ["猫", "狗", "狐"]}


def write_dataset(name, subsets):
    """Write rows by subset and split as the hub stores them: Parquet files, listed in the card."""
    configs = []
    for subset, splits in subsets.items():
        Path(name, subset).mkdir(parents=True)
        for split, rows in splits.items():
            pd.DataFrame(rows).to_parquet(Path(name, subset, f"{split}-00000-of-00001.parquet"))
        data_files = [{"split": split, "path": f"{subset}/{split}-*"} for split in splits]
        configs.append({"config_name": subset, "data_files": data_files})
    Path(name, "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")


@pytest.fixture(autouse=True)
def hub_copies(tmp_path, monkeypatch):
    """`datasets` looks for a name in the working directory before it asks the hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    pairs = {
        f"en-{code}": [
            {"translation": {"en": english, code: translation}}
            for english, translation in zip(ANIMALS["en"], ANIMALS[code], strict=True)
        ]
        for code in ("fr", "zh")
    }
    splits = {name: {"train": rows, "validation": rows[:1]} for name, rows in pairs.items()}
    write_dataset("Helsinki-NLP/opus-100", splits)
    questions = [
        {
            "id": word,
            "title": "Animals",
            "context": f"hen saw {word}",
            "question": "hen saw?",
            "answers": {"text": [word], "answer_start": [8]},
        }
        for word in ANIMALS["en"]
    ]
    write_dataset("rajpurkar/squad", {"plain_text": {"train": questions}})
    news = [{"title": word.upper(), "description": f"hen met {word}"} for word in ANIMALS["en"]]
    write_dataset("sentence-transformers/agnews", {"pair": {"train": news}})


def read_first_example(name):
    return json.loads(Path(f"run/data/{name}.jsonl").read_bytes().splitlines()[0])


def test_the_mt5_recipe_needs_no_data_argument(get_stock_model, run_command):
    settings = [f"model={get_stock_model('mt5')}", "stage2_steps=1", "task_steps=1"]
    run_command("run", "mt5", "--output", "run", *(f"--set={item}" for item in settings))
    assert read_first_example("parallel.en-zh.valid") == {"en": "cat", "zh": "猫"}
    assert read_first_example("text.fr.train") == {"text": "chat"}
    assert read_first_example("questions.en.train")["answer_start"] == 8
    assert read_first_example("headlines.en.train") == {"text": "hen met cat", "headline": "Cat"}
    for task in ("questions", "headlines"):
        config = Generator.from_pretrained(f"run/{task}").config
        assert (config.task, config.languages) == (task, ["en", "fr", "zh"])


def test_the_starter_recipe_resumes_and_trains_nine_directions(get_stock_model, run_command):
    articles = [{"text": f"{word} " + "hen saw dog " * 9, "title": ""} for word in ANIMALS["en"]]
    write_dataset("izumi-lab/wikinews-en-20230728", {"default": {"train": articles}})
    settings = [f"{role}={get_stock_model('flan')}" for role in ("model", "translator")]
    settings += ["question_steps=2", "headline_steps=1", "checkpoint_steps=1"]
    arguments = ["run", "starter", "--output", "run", *(f"--set={item}" for item in settings)]

    def stream_first_words(_, requests, **__):
        """A random model's outputs never end."""
        return (Result(r.text.split()[0], r.direction, 0, "end", False) for r in requests)

    with mock.patch.object(Generator, "stream", stream_first_words), interrupt_at(1):
        run_command(*arguments, status=130)
    assert "-translated]" not in run_command(*arguments).err
    assert read_first_example("headlines.en2de.train") == {"text": "cat", "headline": "Cat"}
    for task in ("questions", "headlines"):
        metrics = json.loads(Path(f"run/{task}/steertext.json").read_bytes())["result"]["metrics"]
        names = [name.split("_")[1] for name in metrics if name.endswith("_acc")]
        assert len({name.replace("en2", "") for name in names}) == 9
        assert Generator.from_pretrained(f"run/{task}").vocabularies.keys() == {"de", "en", "fr"}
        assert Path(f"run/{task}/adapter_model.safetensors").is_file()


def test_only_distinct_long_sentences_get_labels_and_unusable_labels_are_counted(get_stock_model):
    texts = [f"{index} Paris " + "saw a dog " * 10 for index in range(8)]
    sentences = select_sentences(({"text": text} for text in ["cat", *texts, *texts]), 4)
    assert sentences == texts[::2]
    outputs = [("a dog in paris.", "end"), ("", "end"), ("A dog", "length"), (texts[0], "end")]
    generator = Generator.from_pretrained(get_stock_model("flan"))
    generator.stream = lambda *_, **__: [Result(t, "en-en", 0, r, False) for t, r in outputs]
    counts = Counter()
    examples = list(label_headlines(generator, list(map(Request, sentences)), None, counts))
    assert examples == [{"text": texts[0], "headline": "A dog in Paris"}] and counts.total() == 3
    with pytest.raises(InputError, match="give a headline model"):
        next(label_headlines(Generator.from_pretrained(get_stock_model("nllb")), [], None, counts))


def test_a_file_can_replace_a_data_set(run_command):
    Path("news.csv").write_text("Text;Title\nhen met cat;Cat\n")
    run_command("prepare", "headlines", "--lang=en", "--dataset=news.csv", "--output=run/data")
    assert read_first_example("headlines.en.train") == {"text": "hen met cat", "headline": "Cat"}


def test_an_included_recipe_adds_its_tables_and_defaults():
    Path("recipes").mkdir()
    part = 'a = 1\nb = 1\n[first]\ncommand = "init"\nseed = "{a}{b}"\n'
    Path("recipes/part.toml").write_text(part)
    include = '[part]\ninclude = "part.toml"\n'
    (path := Path("recipes/main.toml")).write_text(f'a = 2\n{include}[last]\ncommand = "init"\n')
    assert read_recipe(str(path), {}) == [("first", ["init", "--seed=21"]), ("last", ["init"])]
    for text, message in (
        (f'{include}[first]\ncommand = "init"', "define first twice"),
        (f"{include}seed = 1", "no other key"),
        ('[main]\ninclude = "main.toml"', "cannot include another"),
    ):
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            read_recipe(str(path), {})
