"""`ilm evaluate`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, get_args

from ilm.cli.formatting import format_score_table
from ilm.cli.options import CorpusOptions, MaskOptions, Seed, TrainedModelName, load_infiller
from ilm.config import MIXTURE_SETTINGS, STARTER, Granularity, MaskConfig
from ilm.data.examples import Example
from steertext_shared.cli.console import print_warning, track_progress
from steertext_shared.cli.options import (
    ComputeOptions,
    ConfigFile,
    MultipleValues,
    OutputOptions,
    Switch,
)
from steertext_shared.io.formatting import format_counts, format_json_line

if TYPE_CHECKING:
    from ilm.pipeline import Infiller

_COLUMNS = ("perplexity", "with_end", "context", "count", "tokens", "relative_length", "notes")


def evaluate(
    *,
    model: TrainedModelName = STARTER,
    granularity: Annotated[tuple[Granularity, ...], MultipleValues] = (),
    context: Switch = False,
    per_token_of: str | None = None,
    json: Switch = False,
    seed: Seed = 0,
    config: ConfigFile = None,
    corpus: CorpusOptions = CorpusOptions(),
    masking: MaskOptions = MaskConfig(),
    compute: ComputeOptions = ComputeOptions(),
    out: OutputOptions = OutputOptions(),
) -> None:
    """Measure the perplexity of masked text, as the paper does.

    Parameters
    ----------
    granularity
        Defaults to all that the model was trained on. mixture uses the masking options.
    context
        Also score the text around the blanks.
    per_token_of
        Count tokens with this model's tokenizer, to compare models with different vocabularies.
    json
        Write one JSON object.
    """
    documents = corpus.read_documents("test", seed)
    infiller = load_infiller(model, compute)
    has_spans = any(example.spans is not None for example in documents)
    supported = {"mixture", *(() if has_spans else infiller.record.markers.blanks)}
    from steertext_shared.models.loading import load_tokenizer

    rows = evaluate_granularities(
        infiller,
        documents,
        granularity or [name for name in get_args(Granularity) if name in supported],
        masking=corpus.apply_verse(masking),
        context=context,
        per_token_of=load_tokenizer(per_token_of) if per_token_of else None,
        seed=seed,
        batch_size=compute.batch_size,
    )
    out.write(format_json_line(rows) if json else format_score_table(rows))


def evaluate_granularities(
    infiller: Infiller,
    documents: Sequence[Example],
    granularities: Sequence[Granularity],
    masking: MaskConfig = MaskConfig(),
    **options: Any,
) -> dict[str, dict[str, Any]]:
    """Return the output row of each granularity. `options` are passed to `ilm.evaluate`."""
    from ilm.evaluation import perplexity

    single_span_masking = masking
    if "mixture" in granularities:  # otherwise the mixture's settings are refused as unused
        defaults = {name: getattr(MaskConfig, name) for name in MIXTURE_SETTINGS}
        single_span_masking = replace(masking, **defaults)
    rows: dict[str, dict[str, Any]] = {}
    for name in track_progress(granularities, len(granularities)):
        mask_config = masking if name == "mixture" else single_span_masking
        scores = perplexity.evaluate(infiller, documents, name, masking=mask_config, **options)
        rows[name] = {column: scores[column] for column in _COLUMNS}
        if scores["notes"]:
            print_warning(f"{name}: {format_counts(scores['notes'])}")
    return rows
