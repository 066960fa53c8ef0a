"""transformers' `generate` as the peer of NeuroLogic."""

from harness.constants import BATCH_SHAPE, DEFAULT_SHAPE, BeamShape
from harness.peers.stock_models import batch_by_length, get_batch_size, load_model
from harness.timing import Row, RunConfig, Workload, get_texts


def load_beam_search(config: RunConfig, shape: BeamShape = DEFAULT_SHAPE) -> Workload:
    """Plain beam search, which ignores the rows' constraints."""
    model, tokenizer = load_model(config.neurologic_model, config)

    def generate(rows: list[Row]) -> list[str]:
        outputs = []
        for texts in batch_by_length(get_texts(rows), get_batch_size(config, shape.beam_size)):
            token_ids = model.generate(
                **tokenizer(texts, padding=True, return_tensors="pt").to(model.device),
                do_sample=False,
                num_beams=shape.beam_size,
                no_repeat_ngram_size=0,
                min_new_tokens=shape.token_count,
                max_new_tokens=shape.token_count,
                pad_token_id=tokenizer.pad_token_id,
            )
            outputs += tokenizer.batch_decode(token_ids)
        return outputs

    return generate


def load_batch_beam_search(config: RunConfig) -> Workload:
    return load_beam_search(config, BATCH_SHAPE)
