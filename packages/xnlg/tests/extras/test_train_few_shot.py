"""Few-shot examples in fine-tuning."""

from dataclasses import replace
from unittest import mock

import pytest

import xnlg
from xnlg import FineTuning, InputError, Schedule
from xnlg.training.batches import Stream

SCHEDULE = Schedule(steps=12, batch_size=2, validation_size=2, device="cpu", precision="fp32")
TASK = FineTuning(task="questions", replay=0, few_shot=("zh-zh",), shots=4, few_shot_rate=0.5)


def test_few_shot_batches_use_every_selected_example_and_no_other(random_models, data, tmp_path):
    build_features = mock.patch.object(
        Stream, "build_features", autospec=True, side_effect=Stream.build_features
    )
    with build_features as spy:
        result = xnlg.finetune(
            random_models["translation"], data, tmp_path, TASK, schedule=SCHEDULE
        )
    batches = [
        indices.tolist()
        for stream, indices, _ in (call.args for call in spy.call_args_list)
        if stream.objective.direction.target == "zh"
    ]
    assert sorted(index for batch in batches for index in batch) == sorted([0, 70, 140, 210] * 2)
    assert not any("zh" in name for name in result.metrics)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"few_shot": ()}, "shots applies only to --few-shot"),
        ({"few_shot": ("en-en",)}, "in both"),
        ({"few_shot": ("de-de",)}, "no language 'de'"),
        ({"few_shot_rate": 0.01}, "12 steps have no batch of zh-zh"),
    ],
)
def test_unusable_few_shot_settings_are_refused(random_models, data, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        task = replace(TASK, **settings)
        xnlg.finetune(random_models["translation"], data, tmp_path, task, schedule=SCHEDULE)
