"""A stock `Trainer`, with random batches, dynamic padding and the model's own loss.

It has our examples, batch size, optimizer and schedule, and no dropout. Like our training
functions, it loads the model, validates once, writes a checkpoint and saves the model.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerBase, Trainer, TrainingArguments

from harness.constants import GPT2, LORA_RANK, SMOLLM, TRAINING_BATCH_SIZE, VALIDATION_COUNT
from harness.peers.infilling import CuedLayout
from harness.peers.stock_models import load_model
from harness.timing import Row, RunConfig, Workload

type EncodeFunction = Callable[[PreTrainedTokenizerBase, Row], tuple[list[int], list[int]]]
"""Returns a row's prompt and target token ids."""


def train_causal_model(
    config: RunConfig,
    model_name: str,
    encode_fn: EncodeFunction,
    rows: list[Row],
    *,
    lora: bool = False,
) -> None:
    model, tokenizer = load_model(model_name, replace(config, precision="fp32"))
    tokenizer.padding_side = "right"
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    if lora:
        adapter_config = LoraConfig(r=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, adapter_config)
    features = [
        {"input_ids": prompt_ids + target_ids, "labels": [-100] * len(prompt_ids) + target_ids}
        for prompt_ids, target_ids in (encode_fn(tokenizer, row) for row in rows)
    ]
    with TemporaryDirectory(dir=config.temporary_directory) as output_directory:
        arguments = TrainingArguments(
            output_directory,
            num_train_epochs=1,
            per_device_train_batch_size=TRAINING_BATCH_SIZE,
            learning_rate=2e-3 if lora else 2e-4,
            warmup_steps=0.05,
            optim="adamw_torch_fused",
            eval_strategy="epoch",
            save_strategy="epoch",
            use_cpu=config.device == "cpu",
            bf16=config.precision == "bf16",
            fp16=config.precision == "fp16",
            disable_tqdm=True,
            report_to="none",
        )
        trainer = Trainer(
            model,
            arguments,
            data_collator=DataCollatorForSeq2Seq(tokenizer),
            train_dataset=features,
            eval_dataset=features[:VALIDATION_COUNT],
        )
        trainer.train()
        trainer.save_model()


def load_infilling_training(config: RunConfig) -> Workload:
    layout = replace(CuedLayout.from_starter(), cue=3, hint=0)  # the defaults of `ilm.train`
    return partial(train_causal_model, config, SMOLLM, layout.encode_example, lora=True)


def encode_continuation(
    tokenizer: PreTrainedTokenizerBase, row: Row
) -> tuple[list[int], list[int]]:
    target_ids = tokenizer.encode(" " + row["references"][0])
    return tokenizer.encode(row["text"]), [*target_ids, tokenizer.eos_token_id]


def load_continuation_training(config: RunConfig) -> Workload:
    return partial(train_causal_model, config, GPT2, encode_continuation)
