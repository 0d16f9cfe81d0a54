import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfos_feed import DataError
from tfos_feed._core import listing, signature
from tfos_feed._host import tensorflow_log
from tfos_feed._ml.scoring import outputs, task

sizes = st.integers(1, 4)


@given(st.lists(sizes, max_size=3).map(tuple), st.lists(sizes | st.none(), max_size=3).map(tuple))
def test_a_fitted_row_has_its_values_and_its_axes_unless_one_side_is_flat(have, want):
    if (shape := signature.fitted(have, want)) is not None:
        assert math.prod(shape) == math.prod(have)
        assert all(wanted in (None, size) for size, wanted in zip(shape, want, strict=True))
        before, after = ([size for size in each if size != 1] for each in (have, shape))
        assert before == after or len(have) < 2 or len(after) < 2


@given(st.lists(st.tuples(sizes, sizes), min_size=1), sizes)
def test_every_row_is_in_one_batch_of_rows_like_it(shapes, size):
    order, batches = task.batches_of_like_rows(list(np.array(shapes).T), len(shapes), size)
    assert sorted(row for batch in batches for row in order[batch]) == list(range(len(shapes)))
    assert all(len({shapes[row] for row in order[b]}) == 1 and len(order[b]) <= size for b in batches)


@pytest.mark.parametrize(
    ("logits", "thresholds", "values", "raw", "probability", "prediction"),
    [
        (False, None, [0.75], np.log([0.25, 0.75]), [0.25, 0.75], 1),
        (False, [0.2, 0.8], [0.75], np.log([0.25, 0.75]), [0.25, 0.75], 0),
        (True, None, [math.log(3)], [-math.log(3), math.log(3)], [0.25, 0.75], 1),
        (True, None, np.log([1, 2, 1]), np.log([1, 2, 1]), [0.25, 0.5, 0.25], 1),
    ],
)
def test_a_classifiers_columns(logits, thresholds, values, raw, probability, prediction):
    got = outputs.classified(logits, thresholds, {"y": np.array([values])})
    for column, expected in zip(got.values(), (raw, probability, prediction), strict=True):
        np.testing.assert_allclose(column[0], expected)


def test_an_output_that_is_no_probability_is_refused():
    with pytest.raises(DataError, match="from_logits"):
        outputs.classified(False, None, {"y": np.array([[1.5]])})


def test_hidden_files_are_no_input_and_no_reason_to_refuse():
    entries = [("", True, 0), ("/a", False, 3), ("/_logs/b", False, 2**40), ("/empty", True, 0)]
    assert listing.input_bytes("root", entries, recursive=False) == 3


def test_only_known_lines_are_noise():
    assert tensorflow_log.is_noise("I0000 00:00:1.0 7 port.cc:153] oneDNN custom operations are on.", False)
    assert not tensorflow_log.is_noise("E0000 00:00:1.0 7 cuda_driver.cc:1] failed to allocate 4GiB", True)
    assert [tensorflow_log.is_noise("xla/cuda_status.cc:50\n", after) for after in (True, False)] == [
        True,
        False,
    ]


@given(st.integers(1, 1 << 28), st.integers(0, 1 << 28))
def test_a_scoring_batch_is_large_for_small_rows_and_bounded_for_wide_layers(row_bytes, inner_row_bytes):
    size = task.batch_size_for(row_bytes, inner_row_bytes)
    assert size == 8 or size * max(row_bytes, inner_row_bytes) <= 8 << 20
    assert size >= 1024 or max(row_bytes, inner_row_bytes) > 2048
