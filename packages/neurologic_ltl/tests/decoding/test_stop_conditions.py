import pytest

from neurologic_ltl.decoding.stop_conditions import StopConditions


@pytest.mark.parametrize(
    ("data", "piece", "expected"),
    [(b"a", b"b. c.", b"b."), (b"an EN", b"D of", b"D"), (b"END", b" a", None)],
)
def test_a_piece_is_truncated_after_the_first_stop_string(decoder, data, piece, expected):
    conditions = StopConditions(decoder.vocabulary, [2], [".", "END"])
    assert conditions.truncate_at_stop(data, piece) == expected
