"""Score the models of `xnlg run cpu` beside their baselines, which are trained here if missing.

The data is described in docs/xnlg/quality.md. Outputs are cached in RUN/outputs, so a repeated
command resumes. For a run of `xnlg run starter`, give `--systems starter starter-pipeline`.
"""

import argparse
import json
import shutil
import time
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path

import xnlg
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.io.outputs import write_text_atomically
from steertext_shared.io.records import ReadOptions
from steertext_shared.metrics.scores import Scores
from steertext_shared.training.runs import RunFinishedError
from xnlg.config import TARGET_FIELDS
from xnlg.data.inputs import read_references, read_requests
from xnlg.pipeline.translator import Translator

TASK_DIRECTORIES = {"questions": "qg", "headlines": "summ"}
MONOLINGUAL_DIRECTIONS = ("fr-fr", "zh-zh")
CROSS_LINGUAL_DIRECTIONS = ("en-fr", "en-zh", "zh-en")
SYSTEM_DIRECTIONS = {
    "recipe": ("en-en", *MONOLINGUAL_DIRECTIONS, *CROSS_LINGUAL_DIRECTIONS),
    "en": MONOLINGUAL_DIRECTIONS,
    "pipeline": MONOLINGUAL_DIRECTIONS,
    "all-layers": MONOLINGUAL_DIRECTIONS,
    "supervised": MONOLINGUAL_DIRECTIONS,
    "few-shot": ("zh-zh",),
    "starter": tuple(map("-".join, product(("en", "fr", "de"), repeat=2))),
    "starter-pipeline": ("fr-fr", "de-de"),
}
CPU_RECIPE_SYSTEMS = [system for system in SYSTEM_DIRECTIONS if not system.startswith("starter")]
QUESTION_ONLY_SYSTEMS = ("en", "supervised", "few-shot")
STARTER_TRANSLATOR = "google/flan-t5-base"
"""The recipe's own translator, T5, cannot translate into English."""
ALL_LAYERS_STEPS = {"questions": 480, "headlines": 240}
"""With these, the `all-layers` baseline trains for about as long as the recipe's fine-tuning."""
SUPERVISED_STEPS = 80
FEW_SHOT_STEPS = 80
FEW_SHOT_EXAMPLES = 100
PRECISION = resolve_device(training=True).precision
METRICS = (
    "right_language",
    "references_right_language",
    "bleu",
    "rougeL",
    "meteor",
    "copied_4grams",
    "references_copied_4grams",
    "copy_rule_bleu",
    "copy_rule_rougeL",
)


def find_examples(data_directory: Path, task: str, split: str, language: str) -> Path | None:
    return next((data_directory / TASK_DIRECTORIES[task]).glob(f"{split}.{language}.jsonl*"), None)


def finetune_baseline(
    initial_model: Path, prepared_directory: Path, output: Path, steps: int, **settings: object
) -> None:
    """Fine-tune without replay, unless `output` already has a finished run."""
    start_time = time.perf_counter()
    with suppress(RunFinishedError):
        schedule = xnlg.Schedule(steps=steps, checkpoint_steps=steps // 2)
        config = xnlg.FineTuning(replay=0, **settings)
        xnlg.finetune(initial_model, prepared_directory, output, config, schedule=schedule)
        minutes = (time.perf_counter() - start_time) / 60
        print(f"{output.name} took {minutes:.1f} minutes", flush=True)


@cache
def load_generator(
    system: str, task: str, data_directory: Path, run_directory: Path
) -> xnlg.Generator:
    """Load a system's model, after training it if it is a baseline."""
    model_directory = run_directory / f"{task}-{system}"
    if system in ("recipe", "pipeline", "starter", "starter-pipeline"):
        model_directory = run_directory / task
    elif system == "all-layers":
        finetune_baseline(
            run_directory / "stage2",
            run_directory / "data",
            model_directory,
            ALL_LAYERS_STEPS[task],
            task=task,
            train_layers="all",
        )
    elif system == "supervised":
        labelled_directory = run_directory / "labelled"
        for language in ("fr", "zh"):
            for source_split, split in (("train", "train"), ("dev", "valid")):
                path = find_examples(data_directory, task, source_split, language)
                corpora = xnlg.Corpora(input=(path,))
                xnlg.prepare(
                    task, language, corpora, labelled_directory, split=split, overwrite=True
                )
        finetune_baseline(
            run_directory / task,
            labelled_directory,
            model_directory,
            SUPERVISED_STEPS,
            task=task,
            directions=MONOLINGUAL_DIRECTIONS,
        )
    elif system == "few-shot":
        labelled_directory = run_directory / "few-shot-data"
        corpora = xnlg.Corpora(input=(find_examples(data_directory, task, "train", "zh"),))
        xnlg.prepare(task, "zh", corpora, labelled_directory, overwrite=True)
        for path in (run_directory / "data").glob(f"{task}.en.*.jsonl"):
            shutil.copyfile(path, labelled_directory / path.name)
        finetune_baseline(
            run_directory / task,
            labelled_directory,
            model_directory,
            FEW_SHOT_STEPS,
            task=task,
            few_shot=("zh-zh",),
            shots=FEW_SHOT_EXAMPLES,
            few_shot_rate=0.5,
        )
    return xnlg.Generator.from_pretrained(model_directory, precision=PRECISION)


def generate_texts(
    system: str, task: str, requests: list[xnlg.Request], data_directory: Path, run_directory: Path
) -> list[str]:
    generator = load_generator(system, task, data_directory, run_directory)
    if system.endswith("pipeline"):
        name = run_directory / "stage2" if system == "pipeline" else STARTER_TRANSLATOR
        translator = xnlg.Generator.from_pretrained(name, precision=PRECISION)
        results = Translator(translator).stream_through_pivot(generator, requests, "en")
    else:
        results = generator.generate(requests)
    return [result.text for result in results]


def score_system(
    system: str,
    task: str,
    direction: str,
    split: str,
    data_directory: Path,
    run_directory: Path,
    stride: int,
) -> Scores | None:
    """A cross-lingual direction has no references, and uses a quarter of the examples.

    Return `None` if there are no examples in the source language.
    """
    source_language, target_language = direction.split("-")
    is_cross_lingual = source_language != target_language
    if not (path := find_examples(data_directory, task, split, source_language)):
        return None
    requests = read_requests(
        path, direction, xnlg.GenerateConfig(vocabulary=system != "all-layers")
    )
    requests = requests[:: stride * 4 if is_cross_lingual else stride]
    subset = split if stride == 1 else f"{split}-stride{stride}"
    cache_path = run_directory / "outputs" / f"{subset}.{task}.{system}.{direction}.json"
    if not cache_path.exists():
        texts = generate_texts(system, task, requests, data_directory, run_directory)
        write_text_atomically(cache_path, json.dumps(texts, indent=0))
    texts = json.loads(cache_path.read_text())
    if is_cross_lingual:
        return xnlg.evaluate(texts, None, target_language)
    records = read_references(path, target_language, ReadOptions(column=TARGET_FIELDS[task]))
    references = [record.text for record in records[::stride]]
    return xnlg.evaluate(texts, references, target_language, sources=requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    parser.add_argument("--tasks", nargs="+", choices=TASK_DIRECTORIES, default=TASK_DIRECTORIES)
    parser.add_argument(
        "--systems", nargs="+", choices=SYSTEM_DIRECTIONS, default=CPU_RECIPE_SYSTEMS
    )
    parser.add_argument("--stride", type=int, default=1, help="use every Nth example")
    arguments = parser.parse_args()
    print("task", "system", "direction", "count", *METRICS, sep=" | ")
    for task in arguments.tasks:
        for system in arguments.systems:
            if system in QUESTION_ONLY_SYSTEMS and task != "questions":
                continue
            for direction in SYSTEM_DIRECTIONS[system]:
                scores = score_system(
                    system,
                    task,
                    direction,
                    arguments.split,
                    arguments.data,
                    arguments.run,
                    arguments.stride,
                )
                if scores is None:
                    continue
                cells = [f"{scores[metric]:.1f}" if metric in scores else "" for metric in METRICS]
                print(task, system, direction, scores["count"], *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
