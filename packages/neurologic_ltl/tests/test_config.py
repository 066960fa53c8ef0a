import pytest

from neurologic_ltl import InputError, SearchConfig


@pytest.mark.parametrize(
    "settings",
    [
        {"beam_size": 0},
        {"num": 11},
        {"stop": ""},
        {"beta": float("nan")},
        {"top_p": 0.5},
        {"temperature": 1, "beam_size": 2},
        {"temperature": -1},
        {"temperature": 1, "top_k": 0},
        {"allowed": []},
        {"min_new_tokens": 5, "max_new_tokens": 4},
    ],
)
def test_invalid_settings_are_refused(settings):
    with pytest.raises(InputError):
        SearchConfig(**settings)
