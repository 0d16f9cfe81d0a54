import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfos_feed._core import splitting
from tfos_feed._core.splitting import Claim, Plan, Rule

# Each with the rules that it follows.
FUNCTIONS = [
    (lambda x: 2 * x, {Rule.ROWS, Rule.ANY_ORDER}),
    (lambda x: np.concatenate([x, -x]), {Rule.ANY_ORDER}),
    (lambda x: x.mean(0), {Rule.MEAN}),
    (lambda x: 1e-9 * x.sum(0), {Rule.SUM}),
    (lambda x: x.max(0), set()),
    (lambda x: x - x.mean(0), set()),
    (lambda x: x @ x.T, set()),
    (lambda x: np.sqrt((x**2).mean(0)), set()),
]


@given(st.integers(2, splitting.TRIAL_ROWS))
def test_the_parts_of_a_trial_cover_its_rows_once(rows):
    parts = [range(rows)[part] for part in splitting.parts(rows)]
    assert [row for part in parts for row in part] == list(range(rows))
    assert len(parts) > 1 and all(parts)


@pytest.mark.parametrize(("function", "rules"), FUNCTIONS)
@given(rows=st.integers(8, splitting.TRIAL_ROWS), seed=st.integers(0, 999))
def test_a_function_is_found_to_follow_just_its_own_rules(function, rules, rows, seed):
    x = np.sort(np.random.default_rng(seed).uniform(1, 9, (rows, 3)), 0).astype(np.float32)
    parts = [x[part] for part in splitting.parts(rows)]
    outcomes = function(x), list(map(function, parts)), list(map(len, parts))
    assert {rule for rule in Rule if splitting.holds(rule, *outcomes, 2e-4)} == rules


@given(st.lists(st.tuples(st.booleans(), st.booleans()), max_size=4), st.booleans())
def test_a_step_is_split_only_if_its_gradients_are_means_and_each_term_is_of_one_kind(terms, is_a_mean):
    claims = [Claim(rule, "", "term", n) for n in range(len(terms)) for rule in (Rule.MEAN, Rule.SUM)]
    holding = [verdict for term in terms for verdict in term]
    plan = splitting.plan([*claims, Claim(Rule.MEAN, "the gradient", "gradient")], [*holding, is_a_mean])
    if is_a_mean and all(mean != total for mean, total in terms):
        assert plan == Plan(frozenset(n for n, (_, total) in enumerate(terms) if total))
    else:
        assert plan.whole_because
