"""The XNLG model's own `generate` as the peer of `xnlg.Generator`."""

from functools import partial

import torch
from torch import Tensor
from transformers import AutoTokenizer

import xnlg
from harness.constants import TRANSLATION_LENGTHS
from harness.peers.stock_models import batch_by_length, get_batch_size
from harness.timing import Row, RunConfig, Workload, get_texts


def suppress_tokens(suppressed_mask: Tensor, _input_ids: Tensor, scores: Tensor) -> Tensor:
    """A logits processor. `suppressed_mask` and `scores` are [hypotheses, vocabulary]."""
    return scores.masked_fill(suppressed_mask, -torch.inf).log_softmax(-1)


def load_beam_search(config: RunConfig) -> Workload:
    """English to French, restricted to the French decoding vocabulary and the source's tokens."""
    directory = config.xnlg_directory
    model_class = xnlg.XnlgForConditionalGeneration
    model = model_class.from_pretrained(directory, dtype=config.peer_dtype).to(config.device)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    vocabulary_lines = (directory / "fr.vocab").read_text(encoding="utf-8").splitlines()
    allowed_tokens = [line.partition(" ")[0] for line in vocabulary_lines]
    allowed_ids = tokenizer.convert_tokens_to_ids(allowed_tokens)
    special_ids = sorted(tokenizer.added_tokens_decoder.keys() - {model.config.eos_token_id})
    search = xnlg.GenerateConfig()

    def build_language_ids(language: str, row_count: int) -> Tensor:
        language_id = model.config.languages.index(language)
        return torch.full((row_count,), language_id, device=model.device)

    def translate(rows: list[Row]) -> list[str]:
        sources = [
            [model.config.bos_token_id, *token_ids, model.config.eos_token_id]
            for token_ids in tokenizer(get_texts(rows), add_special_tokens=False).input_ids
        ]
        outputs = []
        for batch in batch_by_length(sources, get_batch_size(config, search.beam_size)):
            inputs = tokenizer.pad({"input_ids": batch}, return_tensors="pt").to(model.device)
            mask_shape = (len(batch), model.config.vocab_size)
            suppressed_mask = torch.ones(mask_shape, dtype=torch.bool, device=model.device)
            suppressed_mask.scatter_(1, inputs.input_ids, False)
            suppressed_mask[:, allowed_ids] = False
            suppressed_mask[:, special_ids] = True
            suppressed_mask = suppressed_mask.repeat_interleave(search.beam_size, 0)
            token_ids = model.generate(
                **inputs,
                language_ids=build_language_ids("en", len(batch)),
                decoder_language_ids=build_language_ids("fr", len(batch)),
                logits_processor=[partial(suppress_tokens, suppressed_mask)],
                num_beams=search.beam_size,
                length_penalty=search.length_penalty,
                no_repeat_ngram_size=search.no_repeat_ngram_size,
                **TRANSLATION_LENGTHS,
            )
            outputs += tokenizer.batch_decode(token_ids, skip_special_tokens=True)
        return outputs

    return translate
