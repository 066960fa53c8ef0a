"""The `evaluate` command."""

from dataclasses import replace

from steertext_shared.cli.options import (
    ConfigFile,
    File,
    HypothesesEncoding,
    OutputOptions,
    ReadParameters,
    Switch,
)
from steertext_shared.errors import InputError, require_extra
from steertext_shared.io.predictions import check_records_aligned, read_hypotheses
from steertext_shared.io.records import ReadOptions
from xnlg.data.inputs import REQUEST_SCHEMA, parse_request, read_references
from xnlg.data.readers import read_corpus
from xnlg.text.languages import parse_language


def evaluate(
    *,
    hypotheses: File,
    lang: str,
    references: File | None = None,
    sources: File | None = None,
    source_column: str | None = None,
    hypotheses_encoding: HypothesesEncoding = "utf-8",
    among: tuple[str, ...] = (),
    json: Switch = False,
    config: ConfigFile = None,
    read_options: ReadParameters = ReadOptions(),
    outputs: OutputOptions = OutputOptions(),
) -> None:
    """Compute BLEU-4, METEOR, ROUGE and the percentage of outputs in the expected language.

    --column and --input-format apply to --references, and --encoding to --sources too.

    Parameters
    ----------
    hypotheses
        One output per line, or generate's JSON Lines. A blank line is an empty output.
    lang
        The expected language of the outputs.
    references
        One per line, or rows with the key reference, question, headline, text or the --lang code.
    sources
        The input of generate, if it is in --lang. Adds copy rates and a copying baseline.
    source_column
        The column or JSON key that holds the text of --sources, if it has another name.
    among
        The candidates of language identification, such as en,fr,zh. By default, those of XLM-15.
    json
        Write one JSON object.
    """
    require_extra("xnlg", "eval", "lingua", "nltk", "sacrebleu", "rouge_score")
    if not references and (read_options.column or read_options.input_format != "auto"):
        raise InputError("--column and --input-format need --references")
    if source_column and not sources:
        raise InputError("--source-column needs --sources")
    reference_records = (
        read_references(references, parse_language(lang), read_options) if references else []
    )
    source_schema = replace(REQUEST_SCHEMA, reports_ignored_keys=False)
    source_options = ReadOptions(column=source_column, encoding=read_options.encoding)
    source_records = list(read_corpus(sources, source_schema, source_options)) if sources else []
    requests = [parse_request(record, column_flag="--source-column") for record in source_records]
    reference_texts = [record.text for record in reference_records]
    if references and sources:
        check_records_aligned(source_records, reference_records)
        if reference_texts == [request.text for request in requests]:
            raise InputError("the references are the sources; name their field with --column")
    hypothesis_records = read_hypotheses(
        hypotheses, reference_records or source_records, encoding=hypotheses_encoding
    )
    from xnlg.evaluation.metrics import evaluate

    texts = [record.text for record in hypothesis_records]
    scores = evaluate(texts, reference_texts or None, lang, sources=requests or None, among=among)
    outputs.write_scores(scores, json=json)
