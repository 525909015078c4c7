import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pangu_dialogue.eval.metrics.intervals import groups_of, holm, mean
from pangu_dialogue.eval.metrics.overlap import estimates, score
from pangu_dialogue.eval.metrics.perplexity import perplexity
from pangu_dialogue.eval.metrics.protocols import Protocol

texts = st.text("甲乙丙", max_size=7)


@given(
    st.lists(st.tuples(texts, texts, st.integers(0, 3)), min_size=1, max_size=8), st.sampled_from(["standard", "eva"])
)
def test_each_value_without_a_dialogue_is_the_score_of_the_rest(rows, protocol):
    pairs, groups = [row[:2] for row in rows], groups_of([row[2] for row in rows])
    found = estimates(pairs, Protocol(protocol), groups)
    for group in set(groups):
        if rest := [pair for pair, own in zip(pairs, groups, strict=True) if own != group]:
            assert {name: each.leave_one_out[group] for name, each in found.items()} == pytest.approx(
                score(rest, Protocol(protocol))
            )


def test_for_a_mean_of_independent_items_it_is_students_t():
    (first, second), groups = np.random.default_rng(0).normal(size=(2, 30)), groups_of(range(30))
    difference, expected = mean(first, groups).against(mean(second, groups)), stats.ttest_rel(first, second)
    assert difference.p_value() == pytest.approx(expected.pvalue)
    assert difference.interval() == pytest.approx(tuple(expected.confidence_interval()))


def test_intervals_cover_the_truth_although_a_dialogues_turns_are_alike():
    rng, dialogues, covered = np.random.default_rng(0), np.repeat(np.arange(25), 8), 0
    for _ in range(1000):
        low, high = mean(rng.normal(size=25)[dialogues] + rng.normal(size=200), dialogues).interval()
        covered += low < 0 < high
    assert 930 < covered < 970


@pytest.mark.parametrize("yes", [0, 7, 40])
def test_share_of_independent_things_has_wilsons_interval(yes):
    found = mean([100] * yes + [0] * (40 - yes), groups_of(range(40))).wilson_interval(40)
    assert found == pytest.approx(
        [100 * end for end in stats.binomtest(yes, 40).proportion_ci(method="wilson")], abs=0.3
    )


def test_one_dialogue_has_no_interval():
    assert mean([1, 2], groups_of("aa")).interval() is None


def test_for_perplexity_it_is_students_t_of_the_loss():
    (first, second), groups = np.random.default_rng(0).gamma(2, 3, size=(2, 30)), groups_of(range(30))
    ours, theirs = (perplexity(nats, np.ones(30), groups) for nats in (first, second))
    assert ours.interval() == pytest.approx(np.exp(stats.ttest_1samp(first, 0).confidence_interval()))
    ratio, expected = ours.against(theirs), stats.ttest_rel(first, second)
    assert ratio.p_value() == pytest.approx(expected.pvalue)
    assert ratio.interval(among=5) == pytest.approx(np.exp(expected.confidence_interval(0.99)))


def test_dialogues_that_all_differ_alike_get_the_sign_test():
    assert mean([7] * 3, groups_of(range(3))).p_value() == stats.binomtest(3, 3).pvalue


def test_correction_is_holms():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])
