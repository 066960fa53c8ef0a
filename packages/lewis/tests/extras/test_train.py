import json
import random
import re
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification, AutoPeftModelForTokenClassification
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForMaskedLM, BartForConditionalGeneration, pipeline

import lewis
from lewis import Classifier, Editor, InputError, Recipe, Request, Stage, Synthesis
from lewis.modeling.serialization import load_model, resolve_run_directory
from lewis.training.classifier import train_classifier
from lewis.training.denoisers import train_denoisers
from lewis.training.extraction import extract_pairs
from lewis.training.generator import train_generator
from lewis.training.run import Run
from lewis.training.synthesis import synthesize_pairs
from lewis.training.tagger import train_tagger
from steertext_shared.io.outputs import lock_file
from steertext_shared.training.runs import lock_directory
from tiny_models import build_tiny_model, interrupt_at

load_editor = partial(Editor.from_pretrained, fluency_model="none")


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, corpus_texts):
    directory = tmp_path_factory.mktemp("data")
    for style, sentences in corpus_texts.items():
        (directory / style).mkdir()
        (directory / style / "train.txt").write_text("\n".join(sentences[10:]))
    return directory


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tokenizer, build_encoder):
    directory = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    bart = BartForConditionalGeneration(
        build_tiny_model("bart", len(tokenizer), init_std=0.1).config
    )
    encoder = build_encoder(AutoModelForMaskedLM, initializer_range=0.1)
    for name, model in {"encoder": encoder, "bart": bart}.items():
        model.save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)
    stage = Stage(model=str(directory / "bart"), steps=150, epochs=99, lora=0, learning_rate=1e-2)
    return Recipe(
        classifier=replace(stage, model=str(directory / "encoder"), learning_rate=3e-3),
        denoiser=stage,
        synthesis=Synthesis(confidence=0.8),
        generator=replace(stage, steps=250),
        tagger=replace(stage, model="classifier", steps=60),
        checkpoint_steps=50,
        device="cpu",
        precision="fp32",
    )


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, data_directory, recipe):
    directory = tmp_path_factory.mktemp("run")
    lewis.train(data_directory, directory, recipe)
    return directory


def copy_directory(run_directory, directory, *excluded):
    return shutil.copytree(run_directory, directory, ignore=shutil.ignore_patterns(*excluded))


def test_three_styles_are_learned_from_unpaired_text(run_directory, corpus_texts):
    editor = load_editor(run_directory)
    for source, to in (("sad", "glad"), ("glad", "loud"), ("loud", "sad")):
        results = editor.transfer(corpus_texts[source][:10], to)
        assert all(result.text in corpus_texts[to] and len(result.edits) == 1 for result in results)


def test_the_files_have_the_authors_formats(run_directory):
    records = [json.loads(line) for line in (run_directory / "synthetic/d0-00000.jsonl").open()]
    assert list(records[0]) == ["intermediate", "original", "original_domain", "d0", "d1", "d2"]
    templates = (run_directory / "synthetic/d0-00000.jsonl.intermediate_sentences.txt").read_text()
    assert templates.splitlines() == [record["intermediate"] for record in records]
    para, mask, tags = (
        (run_directory / f"pairs/{kind}.d2").read_text().splitlines()
        for kind in ("para", "mask", "tags")
    )
    assert len(set(para)) == len(para)
    assert [line.split(" <|endoftext|> ")[1] for line in mask] == para
    assert all({"bad", "cold"} & set(line.split("\t")[1].split()) for line in para)
    tagged = json.loads(tags[0])
    assert list(tagged) == ["source", "true_target", "label", "target"]
    assert tagged["label"].split()[:5] == ["0", "0", "0", "0", "1"]


def test_a_finished_run_is_never_changed(run_directory, data_directory, recipe):
    before = {path: path.stat().st_mtime_ns for path in run_directory.rglob("*") if path.is_file()}
    lewis.train(data_directory, run_directory, recipe)
    with pytest.raises(InputError, match="finished run"):
        lewis.train(
            data_directory, run_directory, replace(recipe, tagger=replace(recipe.tagger, steps=61))
        )
    assert {
        path: path.stat().st_mtime_ns for path in run_directory.rglob("*") if path.is_file()
    } == before


def test_an_interrupted_run_ends_with_the_same_weights(
    run_directory, data_directory, recipe, tmp_path
):
    directory = copy_directory(run_directory, tmp_path / "run", "tagger")
    with interrupt_at(55), pytest.raises(KeyboardInterrupt):
        lewis.train(data_directory, directory, recipe)
    with pytest.raises(InputError, match="no finished tagger"):
        load_editor(directory)
    lewis.train(data_directory, directory, recipe)
    weights = (load_file(path / "tagger/model.safetensors") for path in (run_directory, directory))
    torch.testing.assert_close(*weights)


def test_a_run_that_stores_schedule_and_no_lang_opens_and_resumes(
    run_directory, data_directory, recipe, corpus_texts, tmp_path
):
    directory = copy_directory(run_directory, tmp_path / "run", "tagger")
    recipe = replace(recipe, tagger=replace(recipe.tagger, lora=2, steps=4), checkpoint_steps=2)

    def downgrade_record(stage_name):
        path = directory / stage_name / "steertext.json"
        text = path.read_text().replace('"decay"', '"schedule"')
        path.write_text(re.sub(r',\s*"lang": "en"', "", text))

    for stage_name in (".", "classifier", "generator"):
        downgrade_record(stage_name)
    with interrupt_at(3), pytest.raises(KeyboardInterrupt):
        train_tagger(Run(data_directory, directory, recipe))
    downgrade_record("tagger")
    cosine = replace(recipe, tagger=replace(recipe.tagger, decay="cosine"))
    with pytest.raises(InputError, match="different schedule"):
        train_tagger(Run(data_directory, directory, cosine))
    for run_stage in (train_classifier, train_generator, train_tagger):
        run_stage(Run(data_directory, directory, recipe))
    assert load_editor(directory).classifier.classify(corpus_texts["sad"][0])["sad"] > 0.8
    with pytest.raises(InputError, match="different lang"):
        train_classifier(Run(data_directory, directory, replace(recipe, lang="de")))


def test_the_language_of_a_run_reaches_the_sentence_splitter(
    run_directory, data_directory, recipe, tmp_path
):
    text = "Er kam am 3. Oktober nach Bonn."
    corpus_directory = copy_directory(data_directory, tmp_path / "data")
    (corpus_directory / "sad/valid.txt").write_text(text)
    classifier_stage = Stage(model=str(run_directory / "classifier"), steps=0)
    german_recipe = replace(recipe, classifier=classifier_stage, lang="de")
    german_run = Run(corpus_directory, tmp_path / "run", german_recipe)
    train_classifier(german_run)
    assert len(german_run.corpus.validation["sad"]) == 1
    for stage_name in ("generator", "tagger"):
        copy_directory(run_directory / stage_name, german_run.directory / stage_name)
    for directory, sentence_count in ((german_run.directory, 1), (run_directory, 2)):
        editor = load_editor(directory)
        assert len(editor.transfer(text, "glad", strength=0).sentences) == sentence_count
        assert len(editor.tag([Request(text, "glad")])[0]) == sentence_count
        assert len(editor.classifier.split_sentences(text)) == sentence_count
    with pytest.raises(InputError, match="ISO 639-1 code, such as de, not 'de_DE'"):
        replace(recipe, lang="de_DE")


@pytest.mark.parametrize("stage_name", ["classifier", "denoisers/sad", "pairs", "tagger"])
def test_a_stage_that_another_process_writes_is_refused(
    run_directory, data_directory, recipe, stage_name
):
    with (
        lock_directory(run_directory / stage_name),
        pytest.raises(InputError, match="another process"),
    ):
        lewis.train(data_directory, run_directory, recipe)


def test_a_synthesis_part_that_another_process_writes_is_refused(
    run_directory, data_directory, recipe, tmp_path
):
    directory = copy_directory(run_directory, tmp_path / "run", "d0-*")
    with (
        lock_file(directory / "synthetic/d0-00000.jsonl"),
        pytest.raises(InputError, match="another process"),
    ):
        synthesize_pairs(Run(data_directory, directory, recipe))


def test_label_smoothing_is_refused_where_it_has_no_effect(data_directory, recipe, tmp_path):
    tagger = replace(recipe.tagger, label_smoothing=0.1)
    with pytest.raises(InputError, match=r"remove tagger\.label_smoothing"):
        lewis.train(data_directory, tmp_path, replace(recipe, tagger=tagger))


def test_shards_produce_the_same_pairs(run_directory, data_directory, recipe, tmp_path):
    sharded_run = Run(
        data_directory,
        copy_directory(run_directory, tmp_path / "run", "synthetic", "pairs"),
        recipe,
    )
    synthesize_pairs(sharded_run, 1, 2)
    with pytest.raises(InputError, match="2 of 3 parts are missing"):
        extract_pairs(sharded_run)
    synthesize_pairs(sharded_run, 0, 2)
    extract_pairs(sharded_run)
    for path in (run_directory / "pairs").iterdir():
        assert (sharded_run.directory / "pairs" / path.name).read_bytes() == path.read_bytes()


def test_the_baseline_needs_no_tagger(
    run_directory, data_directory, recipe, corpus_texts, tmp_path
):
    directory = copy_directory(run_directory, tmp_path / "run", "tagger", "generator")
    train_generator(Run(data_directory, directory, recipe), baseline=True)
    results = load_editor(directory, baseline=True).transfer(corpus_texts["sad"][:10], "glad")
    assert all(result.text in corpus_texts["glad"] for result in results)


def test_a_model_with_0_steps_is_unchanged_and_keeps_its_label_order(
    run_directory, data_directory, recipe, corpus_texts, tmp_path
):
    pretrained = copy_directory(run_directory / "classifier", tmp_path / "pretrained")
    config = json.loads((pretrained / "config.json").read_text())
    config |= {"id2label": {"0": "SAD", "1": "loud", "2": "glad"}, "label2id": None}
    (pretrained / "config.json").write_text(json.dumps(config))
    pretrained_recipe = replace(
        recipe,
        classifier=Stage(model=str(pretrained), steps=0),
        denoiser=Stage(model=str(run_directory / "denoisers/{style}"), steps=0),
    )
    pretrained_run = Run(data_directory, tmp_path / "run", pretrained_recipe)
    train_classifier(pretrained_run)
    train_denoisers(pretrained_run)
    assert (
        Classifier.from_pretrained(pretrained_run.directory).classify(corpus_texts["glad"][0])[
            "sad"
        ]
        > 0.8
    )
    weights = (
        load_file(path / "denoisers/sad/model.safetensors")
        for path in (run_directory, pretrained_run.directory)
    )
    torch.testing.assert_close(*weights)
    untrained = replace(recipe, classifier=replace(recipe.classifier, steps=0))
    with pytest.raises(InputError, match="has the labels LABEL_0"):
        train_classifier(Run(data_directory, tmp_path / "other", untrained))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_run_with_adapters_and_the_paper_synthesis_can_be_moved(
    run_directory, data_directory, recipe, corpus_texts, tmp_path, device
):
    def build_lora_stage(model, steps=30):
        return Stage(model=str(model), steps=steps, lora=2, learning_rate=1e-2, dropout=0.1)

    lora_recipe = Recipe(
        classifier=build_lora_stage(run_directory / "classifier", 5),
        denoiser=build_lora_stage(run_directory / "denoisers/{style}", 2),
        synthesis=replace(lewis.PRESETS["paper"].synthesis, layer=0, sentences=60),
        generator=replace(build_lora_stage(run_directory / "generator", 2), label_smoothing=0.1),
        tagger=build_lora_stage("classifier"),
        device=device,
    )
    lewis.train(data_directory, tmp_path / "run", lora_recipe)
    assert not list((tmp_path / "run").rglob("model.safetensors"))
    editor = load_editor((tmp_path / "run").rename(tmp_path / "moved"), device=device)
    assert (
        sum(
            r.text in corpus_texts["glad"]
            for r in editor.transfer(corpus_texts["sad"][:10], "glad")
        )
        >= 8
    )


def read_labels(directory):
    return {"id2label": dict(enumerate(json.loads((directory / "labels.json").read_text())))}


def test_a_full_classifier_has_style_labels_in_a_pipeline(run_directory, corpus_texts):
    classify = pipeline("text-classification", str(run_directory / "classifier"), device="cpu")
    assert [classify(corpus_texts[style][0])[0]["label"] for style in corpus_texts] == list(
        corpus_texts
    )


@pytest.mark.parametrize(
    ("model_type", "classifier_rank"), [("roberta", 3), ("bert", 3), ("roberta", 0)]
)
def test_peft_loads_the_classifier_and_the_tagger(
    run_directory,
    data_directory,
    recipe,
    tokenizer,
    build_encoder,
    tmp_path,
    model_type,
    classifier_rank,
):
    base_directory = tmp_path / "base"
    build_encoder(AutoModel, model_type, initializer_range=0.3).save_pretrained(base_directory)
    tokenizer.save_pretrained(base_directory)
    stage = Stage(model=str(base_directory), steps=3, lora=classifier_rank, learning_rate=0.05)
    recipe = replace(recipe, classifier=stage, tagger=replace(stage, model="classifier", lora=2))
    directory = copy_directory(run_directory, tmp_path / "run", "classifier", "tagger")
    torch.manual_seed(7)
    random_states = random.getstate(), torch.get_rng_state().tolist()
    train_classifier(Run(data_directory, directory, recipe))
    train_tagger(Run(data_directory, directory, recipe))
    load_editor(directory)
    Classifier.from_pretrained(directory)
    assert (random.getstate(), torch.get_rng_state().tolist()) == random_states
    input_ids = torch.tensor([tokenizer.encode("the soup was good .")])

    def compute_logits(role):
        return load_model(directory / role, role, torch.float32)[0].eval()(input_ids).logits

    expected = {role: compute_logits(role) for role in ("classifier", "tagger")}
    loaders = {"tagger": AutoPeftModelForTokenClassification}
    if classifier_rank:
        loaders["classifier"] = AutoPeftModelForSequenceClassification
    for role, loader in loaders.items():
        model = loader.from_pretrained(directory / role, **read_labels(directory / role))
        torch.testing.assert_close(model(input_ids).logits, expected[role], atol=1e-4, rtol=1e-4)
        assert model.config.id2label[0].startswith("glad")

    # Without the classifier's factors, the adapter has the layout of older runs.
    weights_path = directory / "tagger/adapter_model.safetensors"
    slices = {"lora_A": slice(-2, None), "lora_B": (..., slice(-2, None))}
    weights = load_file(weights_path).items()
    save_file(
        {
            key: weight[slices.get(key.split(".")[-2], ...)].contiguous().clone()
            for key, weight in weights
        },
        weights_path,
    )
    config_path = weights_path.with_name("adapter_config.json")
    config_path.write_text(
        json.dumps(json.loads(config_path.read_text()) | {"r": 2, "lora_alpha": 2})
    )
    torch.testing.assert_close(compute_logits("tagger"), expected["tagger"], atol=1e-4, rtol=1e-4)


@pytest.mark.download
def test_the_starter_classifier_has_style_labels_in_a_pipeline():
    directory = resolve_run_directory("starter") / "classifier"
    labels = read_labels(directory)
    classify = pipeline("text-classification", str(directory), model_kwargs=labels, device="cpu")
    expected = Classifier.from_pretrained(device="cpu").classify("it was ok .")
    scores = {row["label"]: row["score"] for row in classify("it was ok .", top_k=None)}
    assert scores == pytest.approx(expected, abs=1e-3)


@pytest.mark.download
def test_peft_loads_the_starter_tagger():
    directory = resolve_run_directory("starter") / "tagger"
    tagger, tokenizer, _ = load_model(directory, "tagger", torch.float32)
    model = AutoPeftModelForTokenClassification.from_pretrained(directory, **read_labels(directory))
    input_ids = torch.tensor([tokenizer.encode("the soup was cold .")])
    expected = tagger.eval()(input_ids).logits
    torch.testing.assert_close(model(input_ids).logits, expected, atol=1e-3, rtol=1e-3)
