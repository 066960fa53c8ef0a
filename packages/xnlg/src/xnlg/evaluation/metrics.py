"""`evaluate` and its metrics. To add one, compute it here and call `scores.add_metric`."""

from collections.abc import Sequence
from statistics import fmean
from types import SimpleNamespace

from lingua import Language, LanguageDetectorBuilder
from nltk.corpus import wordnet
from nltk.stem.snowball import SnowballStemmer
from nltk.translate.meteor_score import single_meteor_score
from nltk.util import ngrams

from steertext_shared.errors import InputError
from steertext_shared.metrics.overlap import compute_rouge
from steertext_shared.metrics.scores import Scores
from steertext_shared.tokenization.words import split_normalized_words
from xnlg.evaluation.baselines import build_copied_question, build_lead_headline
from xnlg.evaluation.overlap import (
    CHARACTER_LEVEL_LANGUAGES,
    compute_normalized_bleu,
    normalize_text,
    split_units,
)
from xnlg.text.languages import parse_language, split_comma_lists
from xnlg.types import Request

XLM_15_LANGUAGES = tuple("ar bg de el en es fr hi ru sw th tr ur vi zh".split())
_LINGUA_LANGUAGES = {language.iso_code_639_1.name.lower(): language for language in Language.all()}


def evaluate(
    hypotheses: Sequence[str],
    references: Sequence[str] | None,
    lang: str,
    *,
    sources: Sequence[Request] | None = None,
    among: Sequence[str] = (),
) -> Scores:
    """Return scores from 0 to 100.

    `among` has the candidates of language identification, by default `XLM_15_LANGUAGES`.
    `right_language` is omitted if lingua has no model of `lang`, as for Khmer. `sources`, which
    must be in `lang`, add the copy rates and the scores of the copying baseline.
    """
    lang = parse_language(lang)
    lengths = {len(items) for items in (references, sources) if items is not None}
    if not hypotheses or lengths - {len(hypotheses)}:
        raise InputError("give at least one hypothesis, and as many references and sources")
    candidates = sorted({lang, *map(parse_language, split_comma_lists(among) or XLM_15_LANGUAGES)})
    scores = Scores(len(hypotheses))
    if lang in _LINGUA_LANGUAGES or among or not references:
        accuracy = _compute_language_accuracy(hypotheses, lang, candidates)
        scores.add_metric("right_language", accuracy, f"lingua|{','.join(candidates)}")
        if references:
            accuracy = _compute_language_accuracy(references, lang, candidates)
            scores.add_metric("references_right_language", accuracy)
    if sources:
        scores.add_metric("copied_4grams", _compute_copy_rate(hypotheses, sources, lang))
    if references:
        scores.add_metric("bleu", *compute_normalized_bleu(hypotheses, references, lang))
        unit = "characters" if lang in CHARACTER_LEVEL_LANGUAGES else "words"
        for name in ("rouge1", "rouge2", "rougeL"):
            scores.add_metric(name, _compute_mean_rouge(hypotheses, references, lang, name), unit)
        scores.add_metric("meteor", *_compute_meteor(hypotheses, references, lang))
    if references and sources:
        mean_length = round(fmean(len(split_units(text, lang)) for text in references))
        copies = [
            build_copied_question(source, lang)
            if source.answer
            else build_lead_headline(source, lang, mean_length)
            for source in sources
        ]
        scores.add_metric("references_copied_4grams", _compute_copy_rate(references, sources, lang))
        scores.add_metric("copy_rule_bleu", compute_normalized_bleu(copies, references, lang)[0])
        scores.add_metric("copy_rule_rougeL", _compute_mean_rouge(copies, references, lang))
    return scores


def _segment_texts(texts: Sequence[str], language: str) -> list[str]:
    return [" ".join(split_units(normalize_text(text), language)) for text in texts]


def _tokenize_texts(texts: Sequence[str], language: str) -> list[list[str]]:
    return [split_normalized_words(text, language) for text in _segment_texts(texts, language)]


def _compute_mean_rouge(
    hypotheses: Sequence[str], references: Sequence[str], language: str, name: str = "rougeL"
) -> float:
    reference_rows = [[text] for text in _segment_texts(references, language)]
    scores = compute_rouge(
        _segment_texts(hypotheses, language), reference_rows, name, language=language
    )
    return fmean(f_measure for f_measure, _ in scores)


def _compute_meteor(
    hypotheses: Sequence[str], references: Sequence[str], language: str
) -> tuple[float, str]:
    """Return mean METEOR and its signature."""
    name = _LINGUA_LANGUAGES[language].name.lower() if language in _LINGUA_LANGUAGES else language
    has_stemmer = name in SnowballStemmer.languages
    has_synonyms = language == "en" and _has_wordnet()
    matchers = {
        "stemmer": SnowballStemmer(name) if has_stemmer else SimpleNamespace(stem=str),
        "wordnet": wordnet if has_synonyms else SimpleNamespace(synsets=lambda _: []),
    }
    pairs = zip(
        _tokenize_texts(references, language), _tokenize_texts(hypotheses, language), strict=True
    )
    score = fmean(single_meteor_score(*pair, **matchers) for pair in pairs)
    stems = name if has_stemmer else "no"
    return 100 * score, f"nltk|stems:{stems}|wordnet:{'yes' if has_synonyms else 'no'}"


def _has_wordnet() -> bool:
    try:
        wordnet.ensure_loaded()
    except LookupError:
        return False
    return True


def _compute_language_accuracy(
    texts: Sequence[str], language: str, candidates: Sequence[str]
) -> float:
    """Return the percentage of `texts` that lingua identifies as `language` among `candidates`."""
    if len(candidates) < 2:
        raise InputError("give --among at least one other language")
    if unknown_codes := [code for code in candidates if code not in _LINGUA_LANGUAGES]:
        raise InputError(f"lingua cannot identify {unknown_codes[0]!r}; check --lang and --among")
    languages = (_LINGUA_LANGUAGES[code] for code in candidates)
    detector = LanguageDetectorBuilder.from_languages(*languages).build()
    predictions = detector.detect_languages_in_parallel_of(list(texts))
    return 100 * predictions.count(_LINGUA_LANGUAGES[language]) / len(predictions)


def _compute_copy_rate(texts: Sequence[str], sources: Sequence[Request], language: str) -> float:
    """Return the percentage of the 4-grams of `texts` that occur in their source."""
    source_rows = _tokenize_texts([source.text for source in sources], language)
    is_copied = []
    for words, source_words in zip(_tokenize_texts(texts, language), source_rows, strict=True):
        source_ngrams = set(ngrams(source_words, 4))
        is_copied += [ngram in source_ngrams for ngram in ngrams(words, 4)]
    return 100 * fmean(is_copied or [0])
