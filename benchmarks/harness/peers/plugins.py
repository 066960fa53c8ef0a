"""transformers' `generate`, on a model with plugins attached, as the peer of Prompt Gating."""

from itertools import batched

import torch

import promptgating
from harness.constants import BART, FLAN_T5, TRANSLATION_LENGTHS
from harness.peers.stock_models import batch_by_length, get_batch_size, load_model
from harness.timing import Row, RunConfig, Workload, get_texts

STARTER_PLUGINS = ["positive", "negative", "past", "present", "future", "keywords"]


def load_plugin_sampling(config: RunConfig) -> Workload:
    """Sampling with the starter plugins attached, and the settings of `GenerateConfig`."""
    model, tokenizer = load_model(BART, config)
    attached = promptgating.attach(model, STARTER_PLUGINS, tokenizer=tokenizer)
    sampling = promptgating.GenerateConfig()

    def generate(rows: list[Row]) -> list[str]:
        torch.manual_seed(0)
        requests = [
            promptgating.Request(row["text"], row["plugin"], row["keywords"]) for row in rows
        ]
        outputs = []
        for batch in batched(requests, get_batch_size(config, 1), strict=False):
            token_ids = model.generate(
                **attached.inputs(batch),
                do_sample=True,
                num_beams=1,
                early_stopping=False,
                no_repeat_ngram_size=0,
                top_k=sampling.top_k,
                temperature=sampling.temperature,
                max_new_tokens=sampling.max_new_tokens,
            )
            outputs += tokenizer.batch_decode(token_ids, skip_special_tokens=True)
        return outputs

    return generate


def load_plugin_translation(config: RunConfig) -> Workload:
    model, tokenizer = load_model(FLAN_T5, config)
    attached = promptgating.attach(model, [config.source_plugin_path], tokenizer=tokenizer)
    search = promptgating.TranslateConfig()

    def translate(rows: list[Row]) -> list[str]:
        outputs = []
        for texts in batch_by_length(get_texts(rows), get_batch_size(config, search.beam_size)):
            inputs = attached.inputs([promptgating.Request(text, config=search) for text in texts])
            token_ids = model.generate(**inputs, num_beams=search.beam_size, **TRANSLATION_LENGTHS)
            outputs += tokenizer.batch_decode(token_ids, skip_special_tokens=True)
        return outputs

    return translate
