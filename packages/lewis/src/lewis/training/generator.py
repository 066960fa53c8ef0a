"""Stage 5: trains the generator, or the baseline. One model serves all target styles."""

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lewis.data.pairs import parse_pair_line
from lewis.edits.masking import add_random_masks
from lewis.modeling.serialization import Role
from lewis.modeling.tokenization import Seq2SeqInput
from lewis.training.extraction import StyledLines, read_pair_files
from lewis.training.features import build_seq2seq_features, create_example_rng
from lewis.training.run import Datasets, Run
from steertext_shared.models.features import Features
from steertext_shared.training.trainer import FeatureDataset


def train_generator(run: Run, *, baseline: bool = False) -> None:
    """If `baseline` is true, train on `para.dK`, which has no templates, instead of `mask.dK`."""
    role: Role = "baseline" if baseline else "generator"
    splits = read_pair_files(run, "para" if baseline else "mask")

    def build_datasets(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Datasets:
        def build_dataset(lines: StyledLines) -> FeatureDataset:
            examples = [parse_pair_line(line, has_template=not baseline) for _, line in lines]

            def build_features(index: int, epoch: int) -> Features:
                style_index, _ = lines[index]
                template, source, target = examples[index]
                if template is not None:
                    rng = create_example_rng(run.recipe.seed, epoch, index)
                    template = add_random_masks(template, rng)
                prompt = Seq2SeqInput(template, source, run.corpus.styles[style_index])
                return build_seq2seq_features(model, tokenizer, prompt, target)

            return FeatureDataset(build_features, [len(line.text) for _, line in lines])

        train_set = build_dataset(splits.train)
        validation_set = build_dataset(splits.validation)
        return train_set, [validation_set[index] for index in range(len(validation_set))]

    stage = run.recipe.generator
    run.train_stage(role, run.build_record(role, stage), stage, build_datasets, inputs=splits.texts)
