"""Stage 2: trains a denoiser for each style, which fills templates in that style."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lewis.config import CLASSIFIER
from lewis.edits.masking import add_span_noise, mask_words
from lewis.edits.words import Words
from lewis.modeling.tokenization import Seq2SeqInput
from lewis.training.features import build_seq2seq_features, create_example_rng
from lewis.training.run import Datasets, Run, get_max_examples
from lewis.training.style_words import StyleWordDetector
from steertext_shared.errors import InputError
from steertext_shared.models.features import Features
from steertext_shared.training.trainer import FeatureDataset

_MAX_VALIDATION_EXAMPLES = 256


def train_denoisers(run: Run, styles: Sequence[str] = ()) -> None:
    """Train the denoisers of `styles`, or of all styles if it is empty."""
    if unknown := set(styles) - set(run.corpus.styles):
        raise InputError(f"there is no style {min(unknown)!r}; use {', '.join(run.corpus.styles)}")
    load_detector = cache(partial(StyleWordDetector, run))
    for style in styles or run.corpus.styles:
        _train_denoiser(run, style, load_detector)


def _train_denoiser(run: Run, style: str, load_detector: Callable[[], StyleWordDetector]) -> None:
    stage = run.recipe.denoiser
    config = run.recipe.synthesis
    inputs: list[object] = [run.corpus.fingerprint, config.noise]
    uses_attention = config.noise == "attention" and stage.steps > 0
    if uses_attention:
        classifier_metadata = run.read_finished_metadata(CLASSIFIER, "train-classifier")
        inputs += [classifier_metadata, config.layer, config.minimal, config.confidence]

    def build_datasets(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Datasets:
        def build_dataset(sentences: list[Words], max_count: int) -> FeatureDataset:
            if uses_attention:
                sample = sentences[: max_count * 3 // 2]  # allows for those that are filtered out
                sentences = load_detector().filter_sentences(sample, style) or sentences
            sentences = sentences[:max_count]
            style_words = load_detector().find_style_words(sentences) if uses_attention else []

            def build_features(index: int, epoch: int) -> Features:
                words = sentences[index]
                rng = create_example_rng(run.recipe.seed, epoch, index)
                if uses_attention and (indices := style_words[index]):
                    mask_count = rng.randint(1, len(indices)) if config.minimal else len(indices)
                    template = mask_words(words, indices[:mask_count])
                else:
                    template = add_span_noise(words, rng, rng.choice(sentences))
                return build_seq2seq_features(model, tokenizer, Seq2SeqInput(template), words)

            return FeatureDataset(build_features, [len(" ".join(words)) for words in sentences])

        validation_set = build_dataset(run.corpus.validation[style], _MAX_VALIDATION_EXAMPLES)
        train_set = build_dataset(run.corpus.train[style], get_max_examples(stage))
        return train_set, [validation_set[index] for index in range(len(validation_set))]

    record = run.build_record("denoiser", stage, style)
    run.train_stage(f"denoisers/{style}", record, stage, build_datasets, inputs=inputs)
