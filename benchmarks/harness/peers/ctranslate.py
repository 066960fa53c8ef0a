"""CTranslate2's plain beam search as a peer of NeuroLogic. Needs `pip install ctranslate2`."""

from tempfile import TemporaryDirectory

import ctranslate2
import torch
from transformers import AutoTokenizer

from harness.constants import DEFAULT_SHAPE
from harness.peers.stock_models import batch_by_length, get_batch_size
from harness.timing import Row, RunConfig, Workload, get_texts


def load_beam_search(config: RunConfig) -> Workload:
    model_name = config.neurologic_model
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    with TemporaryDirectory(dir=config.temporary_directory) as model_directory:
        ctranslate2.converters.TransformersConverter(model_name).convert(
            model_directory, force=True
        )
        generator = ctranslate2.Generator(
            model_directory,
            config.device,
            compute_type="int8" if config.precision == "int8" else config.peer_dtype,
            intra_threads=torch.get_num_threads(),
        )

    def generate(rows: list[Row]) -> list[str]:
        prompts = map(tokenizer.tokenize, get_texts(rows))
        outputs = []
        for batch in batch_by_length(prompts, get_batch_size(config, DEFAULT_SHAPE.beam_size)):
            results = generator.generate_batch(
                batch,
                beam_size=DEFAULT_SHAPE.beam_size,
                min_length=DEFAULT_SHAPE.token_count,
                max_length=DEFAULT_SHAPE.token_count,
                include_prompt_in_result=False,
            )
            outputs += tokenizer.batch_decode([result.sequences_ids[0] for result in results])
        return outputs

    return generate
