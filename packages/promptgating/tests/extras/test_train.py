"""Needs the `train` extra."""

import itertools
import json
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, pipeline

import promptgating
from promptgating import (
    Example,
    Generator,
    InputError,
    Objective,
    PluginConfig,
    Request,
    Schedule,
    attach,
    load_plugins,
    read_examples,
)
from promptgating.data.detokenization import detokenize_text
from promptgating.data.tense import detect_tense
from promptgating.data.tense_augmentation import convert_tense
from promptgating.training.losses import PluginLoss
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.metrics.classification import predict_labels
from steertext_shared.training.runs import lock_directory
from tiny_models import build_tiny_model, build_tiny_tokenizer, interrupt_at

MOODS = {"glad": "good", "sad": "bad"}
EXAMPLES = [
    Example(f"the {noun} {verb} {word}{end}", {"mood": mood, "source": f"die {noun}", "via": "le"})
    for mood, word in MOODS.items()
    for noun, verb, end in itertools.product(("cat", "dog", "soup", "tea"), ("is", "was"), ".!")
]
SHORT_SCHEDULE = Schedule(
    steps=6, batch_size=4, checkpoint_steps=2, patience=9, device="cpu", precision="fp32"
)


def test_the_tense_labeller():
    cases = read_examples(Path(__file__).with_name("tenses.tsv"))
    assert [(e.text, detect_tense(e.text)) for e in cases] == [
        (e.text, e.get_label("tense")) for e in cases
    ]
    assert detect_tense("The year is 1910. We will sail.", len("The year is 1910.")) == "future"


@pytest.mark.parametrize(
    "forms",
    [
        ("The soup was hot.", "The soup is hot.", "The soup will be hot."),
        ("I was late.", "I am late.", "I will be late."),
        ("They did not care.", "They do not care.", "They will not care."),
        ("She really loved the tea.", "She really loves the tea.", "She will really love the tea."),
        ("The boys had a dog.", "The boys have a dog.", "The boys will have a dog."),
    ],
)
def test_convert_tense(forms):
    past, present, future = forms
    assert (convert_tense(past, "present"), convert_tense(present, "past")) == (present, past)
    assert convert_tense(past, "future") == convert_tense(present, "future") == future
    assert convert_tense(future, "past") is convert_tense(f"{past} {past}", "future") is None


@pytest.mark.parametrize("text", ["He's eaten it.", "I do love it.", "I went there in 2015."])
def test_unsupported_sentences_are_not_converted(text):
    assert convert_tense(text, "future") is None


@pytest.mark.parametrize(
    ("tokenised", "text"),
    [
        ("i ca n't go . it 's $ 5 ( really ) !", "I can't go. It's $5 (really)!"),
        ('we don \'t like " mexican " food , sadly .', 'We don\'t like "Mexican" food, sadly.'),
        ("iPhones stay as they are .", "iPhones stay as they are."),
    ],
)
def test_detokenize_text(tokenised, text):
    assert detokenize_text(tokenised) == text


@torch.no_grad()
def compute_log_likelihood(backbone, plugins, text):
    with attach(backbone.model, plugins) as attached:
        inputs = attached.inputs(Request(text, plugins))
        logits = backbone.model(**inputs).logits[0, :-1].log_softmax(-1)
        return logits.gather(1, inputs["decoder_input_ids"][0, 1:, None]).sum().item()


def test_plugins_on_one_base_learn_their_values(backbone, tmp_path):
    settings = {"model": backbone.directory, "prompt_length": 4}
    settings |= {"target_language": "en_XX"} if backbone.model_type == "mbart" else {}
    schedule = replace(SHORT_SCHEDULE, steps=30, checkpoint_steps=30, learning_rate=0.05)
    base = tmp_path / "base.safetensors"
    promptgating.train(
        EXAMPLES, base, PluginConfig(aspect="base", value="all", **settings), schedule=schedule
    )
    preference = {}
    for mood in MOODS:
        path = tmp_path / f"{mood}.safetensors"
        config = PluginConfig(aspect="mood", value=mood, base=str(base))
        promptgating.train(EXAMPLES, path, config, schedule=schedule)
        plugins = load_plugins(path)
        assert [p.name for p in plugins] == ["base", mood]
        assert plugins[0].identity == load_plugins(base)[0].identity
        good, bad = (
            compute_log_likelihood(backbone, plugins, f"the tea is {word}")
            for word in MOODS.values()
        )
        preference[mood] = good - bad
    assert preference["glad"] > preference["sad"] + 0.5
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".safetensors"] * 3


@pytest.mark.parametrize("paper", [False, True])
def test_an_interrupted_run_matches_an_uninterrupted_run(bart, tmp_path, paper):
    config = PluginConfig(
        aspect="keywords", name="k", model=bart.directory, reparameterise=paper, pre_encoder=1
    )
    schedule = replace(SHORT_SCHEDULE, dropout=paper)

    def train_plugin(name, **changes):
        path = tmp_path / f"{name}.safetensors"
        # On one held-out example, a checkpoint from before the interruption may be the best.
        promptgating.train(
            EXAMPLES, path, config, validation=EXAMPLES, schedule=replace(schedule, **changes)
        )
        return load_plugins(path)[0].identity

    with interrupt_at(3), pytest.raises(KeyboardInterrupt):
        train_plugin("interrupted")
    assert not (tmp_path / "interrupted.safetensors").exists()
    with pytest.raises(InputError, match="began with different seed"):
        train_plugin("interrupted", seed=1)
    assert (
        train_plugin("interrupted") == train_plugin("complete") != train_plugin("shorter", steps=2)
    )
    with pytest.raises(InputError, match="already exists"):
        train_plugin("complete")


def train_keywords(backbone, output, *, seed=0, overwrite=False, **plugin_settings):
    config = PluginConfig(aspect="keywords", model=backbone.directory, **plugin_settings)
    schedule = replace(SHORT_SCHEDULE, steps=3, seed=seed)
    return promptgating.train(EXAMPLES, output, config, schedule=schedule, overwrite=overwrite)


def test_overwrite_keeps_the_plugin_and_logs_until_the_new_run_finishes(bart, tmp_path):
    output = tmp_path / "words.safetensors"
    run_directory = tmp_path / "words.run"
    with interrupt_at(0), pytest.raises(KeyboardInterrupt):
        train_keywords(bart, output)
    (run_directory / "tensorboard").mkdir()
    (run_directory / "tensorboard" / "events").write_text("first run")
    train_keywords(bart, output)
    first_plugin = output.read_bytes()

    with interrupt_at(2), pytest.raises(KeyboardInterrupt):
        train_keywords(bart, output, seed=1, overwrite=True)
    assert output.read_bytes() == first_plugin
    assert [path.read_text() for path in run_directory.rglob("events")] == ["first run"]

    with interrupt_at(0):  # a resumed run starts after this step
        train_keywords(bart, output, seed=1, overwrite=True)
    assert load_plugins(output)[0].training["seed"] == 1
    assert list(tmp_path.iterdir()) == [output]


def test_a_locked_run_directory_is_refused(bart, tmp_path):
    with lock_directory(tmp_path / "words.run"), pytest.raises(InputError, match="another process"):
        train_keywords(bart, tmp_path / "words.safetensors")


def test_an_mbart50_run_resumes_in_the_layout_that_it_began_with(mbart50, tmp_path):
    output = tmp_path / "words.safetensors"
    mbart25_start = mock.patch(
        "promptgating.modeling.metadata.get_start_tokens", return_value=["en_XX"]
    )
    with mbart25_start, interrupt_at(2), pytest.raises(KeyboardInterrupt):
        train_keywords(mbart50, output, target_language="en_XX")
    train_keywords(mbart50, output, target_language="en_XX")
    assert load_plugins(output)[0].start == ["en_XX"]
    train_keywords(mbart50, output, target_language="en_XX", overwrite=True)
    assert load_plugins(output)[0].start == ["</s>", "en_XX"]


def test_training_preserves_the_callers_random_state(bart, tmp_path):
    def get_random_state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    build_tiny_model("roberta", len(bart.tokenizer)).save_pretrained(tmp_path / "encoder")
    bart.tokenizer.save_pretrained(tmp_path / "encoder")
    expected = get_random_state()
    train_keywords(bart, tmp_path / "words.safetensors", seed=5)
    promptgating.train_classifier(
        EXAMPLES,
        tmp_path / "judge",
        "mood",
        model=str(tmp_path / "encoder"),
        schedule=replace(SHORT_SCHEDULE, steps=1),
    )
    assert get_random_state() == expected


def test_emphasis_without_other_values_is_refused(bart, tmp_path):
    config = PluginConfig(aspect="mood", value="glad", model=bart.directory)
    with pytest.raises(InputError, match="remove --emphasis"):
        promptgating.train(
            EXAMPLES[:8], tmp_path / "glad.safetensors", config, objective=Objective(emphasis=4)
        )


def test_skipped_examples_are_counted(bart, tmp_path):
    example_counts = Counter()
    config = PluginConfig(aspect="mood", value="GLAD", model=bart.directory, gates=False)
    extra = [Example("the tea"), Example("good " * 300, {"mood": "glad"})]
    options = {
        "schedule": replace(SHORT_SCHEDULE, steps=1),
        "objective": Objective(keep=0.6),
        "example_counts": example_counts,
    }
    promptgating.train(EXAMPLES + extra, tmp_path / "a.safetensors", config, **options)
    assert example_counts["examples with no single mood left out"] == 1
    assert sum(example_counts.values()) == 16 + 2 - 1  # one is held out
    assert not load_plugins(tmp_path / "a.safetensors")[0].get_sizes()["gates"]
    for changes, message in (
        ({"aspect": "temper"}, "give --labels mood"),
        ({"value": "calm"}, "they have glad, sad"),
        ({"aspect": "x", "value": None}, "give a --value"),
    ):
        with pytest.raises(InputError, match=message):
            promptgating.train(EXAMPLES, tmp_path / "b.safetensors", replace(config, **changes))


def test_a_plugin_records_the_top_of_its_bases(bart, tmp_path):
    base = bart.create_plugin("base", "base", "all")
    top, other = (
        bart.create_plugin(n, n, "a", base=("base", base.identity)) for n in ("top", "other")
    )
    promptgating.save_plugins([top, base], path := tmp_path / "top.safetensors")
    config = PluginConfig(aspect="keywords", base=str(path))
    schedule = replace(SHORT_SCHEDULE, steps=1)
    promptgating.train(EXAMPLES, tmp_path / "k.safetensors", config, schedule=schedule)
    assert load_plugins(tmp_path / "k.safetensors")[-1].base == ["top", top.identity]
    promptgating.save_plugins([top, base, other], path, overwrite=True)
    with pytest.raises(InputError, match="holds several plugins"):
        promptgating.train(EXAMPLES, tmp_path / "l.safetensors", config, schedule=schedule)


def test_aligned_texts_are_not_split(tmp_path, run_command):
    (tmp_path / "a.jsonl").write_text('{"text": "A dog runs. It sits.", "source": "Ein Hund."}')
    with pytest.raises(InputError, match="source does not hold for each"):
        run_command("prepare", "--input", tmp_path / "a.jsonl", "--sentences")


def test_from_parallel_text_to_a_translation(mbart, tmp_path, run_command):
    (tmp_path / "en").write_text("".join(f"{e.text}\n" for e in EXAMPLES))
    (tmp_path / "de").write_text("".join(f"{e.get_label('source')}\n" for e in EXAMPLES))
    data = tmp_path / "data.jsonl"
    plugin_directory = tmp_path / "plugins"
    run_command(
        "prepare",
        "--input",
        tmp_path / "en",
        "--source",
        tmp_path / "de",
        "--output",
        data,
        "--keywords",
        "--tense",
        "--balance",
        "tense",
        "--sample",
        12,
    )
    rows = list(map(json.loads, data.read_text().splitlines()))
    assert Counter(row["tense"] for row in rows) == {"past": 6, "present": 6}
    assert all(row["source"][4:] in row["text"] and row["keywords"] for row in rows)
    train = ["train", "--input", data, "--steps", 2, "--device", "cpu", "--output"]
    source = ["--aspect", "source", "--model", mbart.directory, "--language", "de_DE"]
    with pytest.raises(InputError, match="give a target_language"):
        run_command(*train, plugin_directory / "de.safetensors", *source)
    run_command(
        *train,
        plugin_directory / "de.safetensors",
        *source,
        "--target-language",
        "en_XX",
        "--preset",
        "paper",
    )
    base_flags = ["--base", plugin_directory / "de.safetensors"]
    run_command(*train, plugin_directory / "tense.safetensors", "--aspect", "tense", *base_flags)
    run_command(
        *train,
        plugin_directory / "fr.safetensors",
        "--aspect",
        "via",
        "--via",
        "source",
        "--pre-encoder",
        1,
        *base_flags,
    )
    assert load_plugins(plugin_directory / "de.safetensors")[0].get_sizes()["prompt_length"] == 100
    generator = Generator.from_pretrained(library=plugin_directory, device="cpu")
    result = generator.translate("die katze", tense="Past", via="le chat", max_new_tokens=3)
    assert result.plugins == ("de", "fr", "tense")
    with pytest.raises(InputError, match="must be one of past, present, future"):
        generator.translate("die katze", tense="pluperfect")


def test_prepare_translates_into_the_third_language(tmp_path, run_command):
    tokenizer = build_tiny_tokenizer()
    model = build_tiny_model("t5", len(tokenizer))
    model.lm_head.weight.data[tokenizer.eos_token_id] *= 3  # so that translations end
    model.save_pretrained(tmp_path / "t5")
    tokenizer.save_pretrained(tmp_path / "t5")
    texts = sorted({example.text for example in EXAMPLES})
    (tmp_path / "en").write_text("\n".join(texts))
    options = ["--via-model", tmp_path / "t5", "--via-prefix", "one: ", "--device", "cpu"]
    run_command("prepare", "--input", tmp_path / "en", "--output", tmp_path / "out.jsonl", *options)
    translations = [
        json.loads(line)["via"] for line in (tmp_path / "out.jsonl").read_text().splitlines()
    ]
    for text, via in zip(texts, translations, strict=True):
        inputs = tokenizer("one: " + text, return_tensors="pt").input_ids
        tokens = model.generate(inputs, max_new_tokens=2 * inputs.shape[1] + 50)[0]
        ended = bool(tokens[-1] == tokenizer.eos_token_id)
        assert via == tokenizer.decode(tokens, skip_special_tokens=True).strip() * ended
    assert any(translations)


def test_urgency_lowers_marked_logits_until_the_token_occurs(bart):
    batch = {
        "labels": torch.tensor([[5, 6, 7, 6], [8, 9, 0, 0]]),
        "parts": torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]),
        "is_urgent": torch.tensor([[0, 1, 1, 0], [0, 1, 0, 0]]),
    }
    losses = PluginLoss(bart.model, Objective(urgency=3), torch.zeros(10))
    logits = losses._apply_urgency(torch.zeros(1, 6, 10), batch)[0]
    assert [row.nonzero().flatten().tolist() for row in logits] == [
        [6, 7],
        [6, 7],
        [7],
        [],
        [9],
        [9],
    ]
    assert logits.min() == -3


def test_a_stock_trainer_trains_attached_plugins(bart, tmp_path):
    plugin = bart.create_plugin("k", "keywords")
    rows = [dict(bart.tokenizer("tea", text_target="the tea is good."))] * 8
    with attach(bart.model, plugin) as attached:
        arguments = Seq2SeqTrainingArguments(
            tmp_path,
            learning_rate=0.05,
            use_cpu=True,
            save_strategy="no",
            predict_with_generate=True,
            generation_max_length=4,
        )
        trainer = Seq2SeqTrainer(bart.model, arguments, train_dataset=rows, eval_dataset=rows)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        assert trainer.evaluate()["eval_loss"] < before
        expected = bart.model.generate(**attached.inputs(Request(keywords="tea")), max_length=4)
        assert trainer.predict(rows).predictions[0, :4].tolist() == expected[0].tolist()
        attached.save(tmp_path / "k.safetensors")
    assert load_plugins(tmp_path / "k.safetensors")[0].identity != plugin.identity


def test_a_classifier_learns_its_labels(bart, tmp_path):
    build_tiny_model("roberta", len(bart.tokenizer)).save_pretrained(tmp_path / "bert")
    bart.tokenizer.save_pretrained(tmp_path / "bert")
    schedule = replace(
        SHORT_SCHEDULE, steps=60, checkpoint_steps=60, batch_size=8, learning_rate=0.005
    )
    promptgating.train_classifier(
        EXAMPLES, tmp_path / "judge", "mood", model=str(tmp_path / "bert"), schedule=schedule
    )
    good, bad = predict_labels(
        str(tmp_path / "judge"), ["the tea is good.", "the tea is bad."], resolve_device("cpu")
    )
    assert good["glad"] > 0.5 > bad["glad"]
    classifier = pipeline("text-classification", str(tmp_path / "judge"), device="cpu")
    predictions = classifier(["the tea is good.", "the tea is bad."])
    assert [prediction["label"] for prediction in predictions] == ["glad", "sad"]


def test_validation_loss_is_not_smoothed(bart, tmp_path):
    example = EXAMPLES[0]
    result = promptgating.train(
        EXAMPLES,
        tmp_path / "base.safetensors",
        PluginConfig(aspect="base", value="all", model=bart.directory),
        validation=[example],
        schedule=replace(SHORT_SCHEDULE, steps=1),
        objective=Objective(label_smoothing=0.9),
    )
    labels = torch.tensor([[*bart.tokenizer.encode(example.text), bart.tokenizer.eos_token_id]])
    with attach(bart.model, tmp_path / "base.safetensors") as attached:
        expected = bart.model(**attached.inputs(Request(plugins=attached.plugins)), labels=labels)
    assert result.validation_loss == pytest.approx(expected.loss.item(), abs=0.005)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_training_on_cuda(bart, tmp_path):
    schedule = replace(SHORT_SCHEDULE, device="cuda", precision="auto")
    base = tmp_path / "base.safetensors"
    promptgating.train(
        EXAMPLES,
        base,
        PluginConfig(aspect="base", value="all", model=bart.directory),
        schedule=schedule,
    )
    config = PluginConfig(aspect="mood", value="glad", base=str(base), pre_encoder=1)
    assert (
        promptgating.train(EXAMPLES, tmp_path / "a.safetensors", config, schedule=schedule).steps
        == 6
    )
