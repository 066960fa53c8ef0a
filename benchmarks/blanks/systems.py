"""`Infiller` and its two peers, as functions from a masked text to its first fill."""

from collections.abc import Callable

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

import ilm
from blanks.tasks import MaskedText

FILL_MASK = "fill-mask"
BART_GENERATE = "bart-generate"

type FillFn = Callable[[MaskedText], str]


def load_system(name: str, device: str) -> FillFn:
    """`name` is a peer, or a value of `ilm infill --model`."""
    if name == FILL_MASK:
        return _load_fill_mask(device)
    if name == BART_GENERATE:
        return _load_bart(device)
    infiller = ilm.Infiller.from_pretrained(name, device=device, precision="fp32")

    def fill_blank(text: MaskedText) -> str:
        (result,) = infiller.stream([[text.left, ilm.Blank(text.blank_type), text.right]])
        return result.fills[0].text if result.fills else ""

    return fill_blank


def _load_fill_mask(device: str) -> FillFn:
    fill_mask = pipeline("fill-mask", "FacebookAI/roberta-base", device=device, top_k=1)
    return lambda text: fill_mask(f"{text.left}<mask>{text.right}")[0]["token_str"].strip()


def _load_bart(device: str) -> FillFn:
    """Greedy `generate`, given the left context, until it has copied three words of the right."""
    tokenizer = AutoTokenizer.from_pretrained("facebook/bart-base")
    model = AutoModelForSeq2SeqLM.from_pretrained("facebook/bart-base").to(device)

    def fill_blank(text: MaskedText) -> str:
        inputs = tokenizer(f"{text.left}<mask>{text.right}", return_tensors="pt").to(device)
        prefix = [tokenizer.eos_token_id, *tokenizer.encode(text.left.rstrip())[:-1]]
        right_words = text.right.split(" ")
        delimiters = [" ".join(right_words[:count]) for count in (4, 3, 2, 1)]

        def decode_new_tokens(token_ids: torch.Tensor) -> str:
            return tokenizer.decode(token_ids[0, len(prefix) :], skip_special_tokens=True)

        token_ids = model.generate(
            **inputs,
            decoder_input_ids=torch.tensor([prefix], device=device),
            max_new_tokens=20,
            num_beams=1,
            no_repeat_ngram_size=0,
            forced_eos_token_id=None,
            stopping_criteria=[lambda ids, _, **__: delimiters[0] in decode_new_tokens(ids)],
        )
        output = decode_new_tokens(token_ids)
        end = next((output.index(item) for item in delimiters if item and item in output), None)
        return output[:end].strip()

    return fill_blank
