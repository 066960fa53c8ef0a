"""A model directory: transformers' or PEFT's files, and a decoding vocabulary for each language."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Self

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from steertext_shared.errors import InputError
from steertext_shared.io.files import read_lines
from steertext_shared.io.outputs import atomic_write_path, lock_file
from steertext_shared.models.adapters import ADAPTER_CONFIG_FILE, save_adapter
from steertext_shared.models.loading import is_offline, load_config, load_with_auto_class
from steertext_shared.models.transformers_internals import fetch_optional_file
from xnlg.modeling.seq2seq import FORMAT_VERSION, XnlgForConditionalGeneration
from xnlg.modeling.stock import STOCK_CONFIG_FILE, StockConfig, load_stock_model
from xnlg.text.codec import Codec, XnlgCodec
from xnlg.text.stock_codecs import CODEC_CLASSES, create_stock_codec

if TYPE_CHECKING:
    from peft import PeftModel

VOCABULARY_FILE = "{}.vocab"
# These files make a directory loadable, so they are written last, in this order.
_FILE_ORDER = {STOCK_CONFIG_FILE: 1, ADAPTER_CONFIG_FILE: 2, "config.json": 2}


@dataclass
class ModelBundle:
    """The contents of a model directory."""

    model: PreTrainedModel
    """An `XnlgForConditionalGeneration`, or with `stock_config`, a stock encoder-decoder."""
    tokenizer: PreTrainedTokenizerBase
    vocabularies: dict[str, dict[int, int]] = field(default_factory=dict)
    """For each language, counts by token id, most frequent first."""
    stock_config: StockConfig | None = None
    adapter: PeftModel | None = None
    """Wraps `model` while a LoRA adapter is trained. `save` then writes only the adapter."""

    @property
    def config(self) -> PreTrainedConfig:
        """The object that has the model's `languages`, `task` and `reading`."""
        return self.stock_config or self.model.config

    @cached_property
    def codec(self) -> Codec:
        if self.stock_config:
            return create_stock_codec(self.tokenizer, self.stock_config, self.model.config)
        return XnlgCodec(self.tokenizer, self.model.config)

    @classmethod
    def load(
        cls, name: Path | str, dtype: torch.dtype = torch.float32, *, with_vocabularies: bool = True
    ) -> Self:
        """A stock encoder-decoder that `init` has not seen loads as a translation model."""
        name = str(name)
        is_stock = Path(name, STOCK_CONFIG_FILE).is_file()
        if is_stock or (config := load_config(name)).model_type in CODEC_CLASSES:
            path = _fetch_file(name, STOCK_CONFIG_FILE)
            stored = StockConfig.read(path) if path else StockConfig()
            model, tokenizer = load_stock_model(stored.weights or name, dtype, stored.revision)
            bundle = cls(model, tokenizer, {}, replace(stored, weights=None, revision=None))
        elif config.model_type != "xnlg":
            raise InputError(
                f"{name} is not an XNLG model; create one with xnlg init, "
                "or translate with a T5, mBART, M2M100, NLLB or Marian model"
            )
        elif config.format_version > FORMAT_VERSION:
            raise InputError(f"{name} was written by a newer steertext; upgrade to open it")
        else:
            model_class = XnlgForConditionalGeneration
            bundle = cls(*load_with_auto_class(model_class, "XNLG model", name, dtype, config))
        for language in bundle.config.languages if with_vocabularies else ():
            if path := _fetch_file(name, VOCABULARY_FILE.format(language)):
                bundle.vocabularies[language] = bundle.read_vocabulary(path)
        return bundle

    def read_vocabulary(
        self, path: Path, convert_token: Callable[[str], str] = str
    ) -> dict[int, int]:
        """Read lines of a token and an optional count. Tokens that the model lacks are skipped."""
        counts: dict[int, int] = {}
        for line in read_lines(path):
            token, _, count = line.text.replace("\t", " ").strip(" ").partition(" ")
            if not (count := count.strip() or "0").isdecimal():
                raise line.build_error("expected a token and its count")
            token_id = self.codec.ids_by_token.get(convert_token(token))
            if token_id is not None and token_id < self.codec.vocab_size:
                counts.setdefault(token_id, int(count))
        if not counts:
            raise InputError(f"{path} has none of the model's tokens; run xnlg vocabulary")
        return counts

    def write_vocabulary(self, path: Path, counts: Mapping[int, int]) -> None:
        tokens = self.tokenizer.convert_ids_to_tokens(list(counts))
        lines = (f"{token} {count}\n" for token, count in zip(tokens, counts.values(), strict=True))
        with lock_file(path), atomic_write_path(path) as temporary_path:
            temporary_path.write_bytes("".join(lines).encode())

    def save(self, directory: Path) -> None:
        """If `stock_config.weights` names a model, `directory` refers to it and gets no copy."""
        with _stage_files(directory) as staging:
            if self.adapter:
                save_adapter(self.adapter, staging)
            elif not (self.stock_config and self.stock_config.weights):
                self.model.config.use_cache = True
                self.model.save_pretrained(staging)
                self.tokenizer.save_pretrained(staging)
            if self.stock_config:
                self.stock_config.write(staging / STOCK_CONFIG_FILE)
            for language, counts in self.vocabularies.items():
                self.write_vocabulary(staging / VOCABULARY_FILE.format(language), counts)


def copy_model(source_directory: Path, directory: Path) -> None:
    with _stage_files(directory) as staging:
        for path in filter(Path.is_file, source_directory.iterdir()):
            shutil.copy(path, staging)


@contextmanager
def _stage_files(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, each of whose files then replaces one in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for stale_directory in directory.glob("*.partial"):
        shutil.rmtree(stale_directory, ignore_errors=True)
    with TemporaryDirectory(".partial", dir=directory) as staging:
        yield Path(staging)
        for path in sorted(Path(staging).iterdir(), key=lambda p: _FILE_ORDER.get(p.name, 0)):
            path.replace(directory / path.name)


def _fetch_file(name: str, filename: str) -> Path | None:
    return fetch_optional_file(name, filename, revision=None, local_files_only=is_offline(name))
