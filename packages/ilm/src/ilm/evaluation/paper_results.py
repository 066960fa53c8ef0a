"""The recipe and the test perplexities of Donahue, Lee and Liang (2020)."""

from dataclasses import dataclass
from typing import Literal, cast, get_args

from ilm.config import GPT2, Granularity, ModelConfig, Task
from steertext_shared.training.config import TrainingConfig

Dataset = Literal["stories", "abstracts", "lyrics"]
ModelType = Literal[
    "ilm", "lm", "lmrev", "lmall", "ilmscratch", "lmscratch", "lmrevscratch", "lmallscratch"
]


@dataclass(frozen=True, kw_only=True)
class PaperTrainingConfig(TrainingConfig):
    batch_size: int = 24
    """Number of examples in a batch, on each device."""


# Each cell is stories/abstracts/lyrics, and the columns are in the order of `Granularity`.
_PERPLEXITIES = {
    "lm": "18.3/27.9/27.7 17.6/25.7/20.8 17.5/25.5/23.9 18.3/24.2/20.8 19.2/25.5/28.2 17.1/23.0/28.7",
    "lmrev": "27.1/46.5/34.3 25.1/36.7/23.7 26.5/39.0/29.2 26.5/42.8/23.7 26.6/45.0/34.8 24.1/45.0/35.1",
    "lmall": "15.6/22.3/21.4 17.8/25.2/21.5 15.1/24.4/19.3 20.4/23.4/21.5 14.5/20.5/18.6 7.5/15.8/9.5",
    "ilm": "15.6/22.4/22.6 18.1/23.9/23.0 14.9/23.5/20.2 20.7/22.5/23.0 13.8/21.5/18.8 5.4/14.2/8.5",
    "lmscratch": "36.0/65.4/33.5 33.4/52.1/25.1 34.0/52.8/28.9 35.6/51.5/25.1 36.1/62.5/34.1 32.3/57.2/34.8",
    "lmrevscratch": "35.1/92.2/35.8 32.9/53.9/24.7 34.9/59.3/30.4 34.8/65.1/24.7 36.4/89.1/36.3 31.6/100.0/36.7",
    "lmallscratch": "27.1/53.8/27.1 30.4/44.6/26.2 27.0/46.2/24.3 33.4/45.0/26.2 26.4/60.1/24.3 12.6/51.8/12.5",
    "ilmscratch": "26.7/51.0/31.0 30.8/45.3/30.6 25.5/46.0/27.5 34.3/45.3/30.6 23.1/49.5/26.3 9.2/37.9/12.2",
}  # fmt: skip


def get_paper_perplexities(dataset: Dataset, model_type: ModelType) -> dict[str, float]:
    column = get_args(Dataset).index(dataset)
    cells = zip(get_args(Granularity), _PERPLEXITIES[model_type].split(), strict=True)
    return {granularity: float(cell.split("/")[column]) for granularity, cell in cells}


def build_paper_model_config(model_type: ModelType, model: str = GPT2) -> ModelConfig:
    task = cast(Task, model_type.removesuffix("scratch"))
    return ModelConfig(
        model=model,
        task=task,
        layout="paper",
        scratch=task != model_type,
        train_context=True,
        max_length=256,
    )
