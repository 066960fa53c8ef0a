"""Runs all training stages in order."""

from collections.abc import Callable
from pathlib import Path

from lewis.config import CLASSIFIER, Recipe
from lewis.modeling.serialization import load_bart_config
from lewis.training.classifier import train_classifier
from lewis.training.denoisers import train_denoisers
from lewis.training.extraction import extract_pairs
from lewis.training.generator import train_generator
from lewis.training.run import Run
from lewis.training.synthesis import synthesize_pairs
from lewis.training.tagger import train_tagger
from steertext_shared.errors import check_range
from steertext_shared.hardware.process_state import preserve_random_state
from steertext_shared.io.records import ReadOptions
from steertext_shared.models.loading import load_config


def train(
    data: Path | str,
    output: Path | str,
    recipe: Recipe | None = None,
    *,
    log: Callable[[str], None] = lambda _: None,
    read_options: ReadOptions | None = None,
) -> None:
    """Train on `data/<style>/train.txt` into the directory `output`, or resume the run there."""
    run_stages(Run(Path(data), Path(output), recipe or Recipe(), log, read_options))


@preserve_random_state()
def run_stages(run: Run) -> None:
    _check_base_models(run)
    train_classifier(run)
    train_denoisers(run)
    synthesize_pairs(run)
    extract_pairs(run)
    train_generator(run)
    train_tagger(run)


def _check_base_models(run: Run) -> None:
    """Raise the errors of later stages before any training starts."""
    recipe = run.recipe
    layer_count = load_config(recipe.classifier.model).num_hidden_layers
    check_range("synthesis.layer", recipe.synthesis.layer, -1, layer_count - 1)
    denoisers = (run.build_record("denoiser", recipe.denoiser, s) for s in run.corpus.styles)
    for name in {recipe.generator.model, *(record.base_model for record in denoisers)}:
        load_bart_config(name)
    if recipe.tagger.model != CLASSIFIER:
        load_config(recipe.tagger.model)
