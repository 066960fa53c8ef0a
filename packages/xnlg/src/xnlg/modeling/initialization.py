"""Creates a model for pre-training, and its decoding vocabularies."""

from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, PreTrainedTokenizerBase, XLMWithLMHeadModel

from steertext_shared.errors import InputError
from steertext_shared.hardware.process_state import preserve_random_state
from steertext_shared.io.fingerprints import compute_files_fingerprint
from steertext_shared.models.loading import load_config, load_with_auto_class
from steertext_shared.models.metadata import write_metadata
from steertext_shared.training.runs import open_run
from xnlg.config import SCRATCH, ModelConfig, check_defaults
from xnlg.data.directory import DataDirectory
from xnlg.data.vocabularies import build_decoding_vocabularies, count_tokens
from xnlg.modeling import tokenization, weights
from xnlg.modeling.seq2seq import XnlgConfig
from xnlg.modeling.serialization import VOCABULARY_FILE, ModelBundle
from xnlg.modeling.stock import STOCK_CONFIG_FILE
from xnlg.modeling.weights import LANGUAGE_EMBEDDINGS, OUTPUT_BIAS, TOKEN_EMBEDDINGS, StateDict
from xnlg.text.codec import XnlgCodec
from xnlg.text.languages import Direction, get_language_id, parse_language, split_comma_lists
from xnlg.text.stock_codecs import CODEC_CLASSES

_POINTER_SIZE = 128
_CODEC_KEYS = ("spelling", "do_lowercase_and_remove_accent")
_ARCHITECTURE_FIELDS = ("encoder_layers", "decoder_layers", "copying", "same_language", "trim")


@preserve_random_state()
def init(data: Path | str, output: Path | str, config: ModelConfig | None = None) -> ModelBundle:
    """Save a new model in `output`, with decoding vocabularies from the prepared `data`."""
    directory = DataDirectory(Path(data))
    output = Path(output)
    config = config or ModelConfig()
    languages = sorted(set(map(parse_language, split_comma_lists(config.languages))))
    languages = languages or directory.list_languages()
    settings = asdict(config) | {"data": compute_files_fingerprint(directory.list_training_files())}
    torch.manual_seed(config.seed)
    architecture: dict[str, Any] = {
        "languages": languages,
        "encoder_layers": config.encoder_layers,
        "decoder_layers": config.decoder_layers,
        "pointer_size": _POINTER_SIZE * config.copying,
        "same_language": config.same_language,
        "base_model": config.model,
    }
    if config.model == SCRATCH:
        bundle = _create_from_scratch(config, directory, architecture)
    elif _is_stock_model(config.model):
        bundle = _create_from_stock(config, languages)
    else:
        bundle = _create_from_pretrained(config, directory, architecture)
    counts = count_tokens(directory, bundle.codec, languages)
    bundle.vocabularies = build_decoding_vocabularies(counts)
    with open_run(output, settings):
        bundle.save(output)
        write_metadata(output, settings, {"tokens": bundle.codec.vocab_size})
    return bundle


def add_vocabulary(
    model_directory: Path,
    language: str,
    source: DataDirectory | Path,
    *,
    max_size: int | None,
    excluded_characters: str,
    overwrite: bool,
) -> int:
    """Write a decoding vocabulary from data or from a `LANG.vocab` file, and return its size."""
    if (path := model_directory / VOCABULARY_FILE.format(language)).exists() and not overwrite:
        raise InputError(f"{path} already exists; add --overwrite to replace it")
    bundle = ModelBundle.load(model_directory, with_vocabularies=False)
    get_language_id(bundle.config.languages, language)
    if isinstance(source, Path):
        convert_token = str if bundle.stock_config else tokenization.convert_fastbpe_token
        counts = bundle.read_vocabulary(source, convert_token)
    else:
        all_counts = count_tokens(source, bundle.codec, source.list_languages())
        if not (counts := build_decoding_vocabularies(all_counts).get(language, {})):
            raise InputError(f"{source.path} has no training text in {language}")
    allowed_counts = (
        (token_id, count)
        for token_id, count in counts.items()
        if set(excluded_characters).isdisjoint(bundle.codec.join_tokens([token_id]))
    )
    if not (vocabulary := dict(islice(allowed_counts, max_size))):
        raise InputError("--without excludes every token")
    bundle.write_vocabulary(path, vocabulary)
    return len(vocabulary)


def _is_stock_model(name: str) -> bool:
    if Path(name, STOCK_CONFIG_FILE).is_file():
        return True
    model_type = load_config(name).model_type
    if model_type == "marian":
        raise InputError(f"{name} is a Marian model, which can only translate; give mT5 or mBART")
    return model_type in CODEC_CLASSES


def _create_from_stock(config: ModelConfig, languages: list[str]) -> ModelBundle:
    """The model is unchanged, so the new directory refers to its weights."""
    check_defaults(config, _ARCHITECTURE_FIELDS, "a model whose decoder is new")
    bundle = ModelBundle.load(config.model, with_vocabularies=False)
    bundle.config.languages = languages
    bundle.config.weights = bundle.model.name_or_path
    bundle.config.revision = bundle.model.hub_revision
    for language in languages:
        bundle.codec.check_direction(Direction(language, language))
    return bundle


def _create_from_scratch(
    config: ModelConfig, data: DataDirectory, architecture: dict[str, Any]
) -> ModelBundle:
    texts = (text for language in architecture["languages"] for text in data.read_texts(language))
    tokenizer = tokenization.train_tokenizer(texts, config.vocabulary_size)
    model = weights.create_model(
        tokenizer,
        vocab_size=len(tokenizer),
        d_model=config.width,
        ffn_dim=4 * config.width,
        head_count=config.heads,
        **architecture,
    )
    weights.initialize_decoder(model, model.encoder.state_dict())
    return ModelBundle(model, tokenizer)


def _create_from_pretrained(
    config: ModelConfig, data: DataDirectory, architecture: dict[str, Any]
) -> ModelBundle:
    state_dict, tokenizer, base_settings = _load_encoder(config.model)
    if (layer_count := weights.count_layers(state_dict)) < config.encoder_layers:
        raise InputError(f"{config.model} has {layer_count} layers; lower --encoder-layers")
    vocab_size, hidden_size = state_dict[TOKEN_EMBEDDINGS].shape
    state_dict.setdefault(OUTPUT_BIAS, torch.zeros(vocab_size))
    base_languages = base_settings.pop("languages", [])
    language_embeddings = torch.zeros(len(architecture["languages"]), hidden_size)
    for index, code in enumerate(architecture["languages"]):
        if code in base_languages:
            language_embeddings[index] = state_dict[LANGUAGE_EMBEDDINGS][base_languages.index(code)]
    state_dict[LANGUAGE_EMBEDDINGS] = language_embeddings
    used_ids = None
    if config.trim:
        codec_settings = {key: base_settings[key] for key in _CODEC_KEYS if key in base_settings}
        codec = XnlgCodec(tokenizer, XnlgConfig(vocab_size=vocab_size, **codec_settings))
        counts = np.sum(list(count_tokens(data, codec, architecture["languages"]).values()), 0)
        used_ids = set(np.flatnonzero(counts >= config.trim).tolist())
    tokenizer, old_ids = tokenization.trim_tokenizer(tokenizer, used_ids, vocab_size)
    state_dict |= {key: state_dict[key][old_ids] for key in (TOKEN_EMBEDDINGS, OUTPUT_BIAS)}
    dimensions = weights.infer_dimensions(state_dict)
    model = weights.create_model(tokenizer, **(architecture | base_settings | dimensions))
    weights.load_weights(model.encoder, state_dict)
    weights.initialize_decoder(model, state_dict)
    return ModelBundle(model, tokenizer)


def _load_encoder(name: str) -> tuple[StateDict, PreTrainedTokenizerBase, dict[str, Any]]:
    """Return an encoder's weights, its tokenizer, and the settings not implied by weight shapes."""
    config = load_config(name)
    if config.model_type not in ("xnlg", "xlm", "bert", "xlm-roberta"):
        raise InputError(
            f"{name} is a {config.model_type}; give an XLM, XLM-R, BERT or MiniLM encoder, "
            "or a T5, mT5, mBART, M2M100 or NLLB model"
        )
    settings = {"head_count": config.num_attention_heads, "layer_norm_eps": config.layer_norm_eps}
    if config.model_type == "xnlg":
        bundle = ModelBundle.load(name)
        inherited_keys = ("languages", *_CODEC_KEYS, "activation_function", "base_model")
        settings |= {key: getattr(config, key) for key in inherited_keys}
        return bundle.model.encoder.state_dict(), bundle.tokenizer, settings
    if config.model_type == "xlm":
        model, tokenizer = load_with_auto_class(
            XLMWithLMHeadModel, "XLM", name, torch.float32, config
        )
        ids = getattr(config, "lang2id", None) or {}
        settings |= {
            "languages": sorted(ids, key=ids.__getitem__) if config.use_lang_emb else [],
            "spelling": "xlm",
            "do_lowercase_and_remove_accent": tokenizer.do_lowercase_and_remove_accent,
            "activation_function": "gelu" if config.gelu_activation else "relu",
        }
        tokens = sorted(tokenizer.encoder, key=tokenizer.encoder.get)[: config.vocab_size]
        merges = [pair for pair in tokenizer.bpe_ranks if len(pair) == 2]
        state_dict = weights.convert_xlm_weights(model.state_dict())
        return state_dict, tokenization.build_bpe_tokenizer(tokens, merges), settings
    model, tokenizer = load_with_auto_class(
        _AutoModelWithoutPooler, "encoder", name, torch.float32, config
    )
    is_wordpiece = type(tokenizer.backend_tokenizer.model).__name__ == "WordPiece"
    settings["spelling"] = "words" if is_wordpiece else "raw"
    settings["activation_function"] = config.hidden_act
    first_position = 0 if config.model_type == "bert" else config.pad_token_id + 1
    return weights.convert_bert_weights(model.state_dict(), first_position), tokenizer, settings


class _AutoModelWithoutPooler:
    """Masked language model checkpoints lack the pooler weights that `AutoModel` expects."""

    from_pretrained = partial(AutoModel.from_pretrained, add_pooling_layer=False)
