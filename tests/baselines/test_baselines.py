"""The other selectors, against published values and reimplementations with other libraries."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from scipy.special import softmax
from scipy.stats import entropy, spearmanr
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import BayesianRidge, Lasso, LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from l1sel import baselines
from l1sel.baselines import cross_validation, logme, parc, sfda, transfer_score
from l1sel.utils.arrays import create_permutation

each_score = pytest.mark.parametrize("score", [logme, sfda, parc])
given_shapes = given(st.integers(0, 999), st.integers(3, 40), st.integers(2, 5))
few_examples = settings(max_examples=12)


def make_clusters(seed=0, width=6, classes=3, rows=150, spread=0.7):
    """With classes of unequal size, and features of unequal scale."""
    random = np.random.default_rng(seed)
    y = np.concatenate([np.arange(classes), random.integers(classes, size=rows - classes)])
    centres = spread * random.normal(size=(classes, width))
    return (centres[y] + random.normal(size=(rows, width))) * random.uniform(0.2, 0.6, width), y


def test_the_values_of_the_authors_code():
    i, j = np.arange(60)[:, None], np.arange(5)
    x, y = np.sin((i + 1) * (j + 1)) + (j == i % 3), i[:, 0] % 3
    z = x[:, 0] - 2 * x[:, 3] + np.cos(7 * i[:, 0])
    actual = logme(x, y), logme(x, z), sfda(x, y), parc(x, y)
    assert actual == pytest.approx([-0.71853995, -1.29716195, 0.44375913, 18.5602006], rel=1e-8)


def test_the_submodules_load_on_first_use():
    code = "import l1sel, sys; assert 'torch' not in sys.modules; l1sel.theory.Plan"
    subprocess.run([sys.executable, "-c", f"{code}; l1sel.baselines.logme"], check=True)


@few_examples
@given_shapes
def test_logme_is_the_evidence_of_bayesian_ridge(seed, width, classes):
    x, y = make_clusters(seed, width, classes)
    targets = x @ np.random.default_rng(seed).normal(size=(width, 2)) + np.sin(y)[:, None]
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    model = BayesianRidge(fit_intercept=False, compute_score=True, tol=1e-9, **flat)
    evidence = [model.fit(x, target).scores_[-1] / len(x) for target in targets.T]
    assert logme(x, targets) == pytest.approx(np.mean(evidence), abs=1e-5)
    assert logme(x, y) == pytest.approx(logme(x, np.eye(classes)[y], task="regression"))


@few_examples
@given_shapes
def test_sfda_is_two_rounds_of_shrunk_discriminant_analysis(seed, width, classes):
    x, y = make_clusters(seed, width, classes)
    scatter = LinearDiscriminantAnalysis(solver="lsqr").fit(x, y).covariance_
    vector = np.linalg.matrix_power(scatter, 6).sum(1)
    top = np.linalg.norm(scatter @ vector) / np.linalg.norm(vector)
    model = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=np.exp(-5 * top)).fit(x, y)
    q = softmax(model.predict_proba(x), 1)[np.arange(len(y)), y, None]
    mixed = q * x + (1 - q) * np.stack([np.delete(model.means_, c, 0).mean(0) for c in y])
    expected = model.fit(mixed, y).predict_proba(mixed)[np.arange(len(y)), y].mean()
    assert sfda(x, y) == pytest.approx(expected, rel=1e-8)


@few_examples
@given_shapes
def test_parc_is_spearmans_correlation(seed, width, classes):
    x, y = make_clusters(seed, width, classes)
    whitened = PCA(min(32, width), whiten=True, svd_solver="full").fit_transform(x)
    expected = spearmanr(pdist(whitened, "correlation"), pdist(y[:, None], "hamming")).statistic
    assert parc(x, y) == pytest.approx(100 * expected, abs=1e-6)


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=30))
def test_tied_pairs_share_their_rank(pairs):
    values, in_subset = np.array([*pairs, (0, True), (1, False)]).T
    actual = baselines.pairs._compute_spearman(values / 7, values[in_subset == 1] / 7)
    assert actual == pytest.approx(spearmanr(values, in_subset).statistic)


def test_parc_reads_a_seeded_sample():
    x, y = make_clusters(rows=700)
    rows = create_permutation(700, 3)[:500]
    assert parc(x, y, seed=3) == pytest.approx(parc(x[rows], y[rows], rows=None))
    assert abs(parc(x, y, seed=4) - parc(x, y, seed=3)) > 0.01
    assert parc(x, y, rows=None, seed=4) == pytest.approx(parc(x, y, rows=None, seed=3))


@pytest.mark.parametrize("spread", [0, 6])
def test_transfer_score_is_the_sum_of_its_three_terms(spread):
    x, _ = make_clusters(rows=8000, spread=spread)
    random = np.random.default_rng(1)
    weight, bias = random.normal(size=(4, 6)), random.normal(size=4)
    weight[2] = 0
    angles = np.arccos(1 - np.nan_to_num(pdist(weight, "cosine"), nan=1))
    p = softmax(x @ weight.T + bias, 1)
    information = (entropy(p.mean(0)) - entropy(p, axis=1).mean()) / np.log(4)
    tree = KDTree(x)
    empty = tree.query(random.uniform(x.min(0), x.max(0), (4000, 6)))[0].mean()
    hopkins = empty / (empty + tree.query(x[:4000], 2)[0][:, 1].mean())
    expected = hopkins + information - np.mean((angles - np.arccos(-1 / 3)) ** 2)
    scores = [transfer_score(x, weight, bias, seed=seed) for seed in (0, 0, 1, 2)]
    assert scores[0] == scores[1] != scores[2]
    assert np.mean(scores[1:]) == pytest.approx(expected, abs=0.006)  # the sampling error


@each_score
def test_noise_lowers_the_score(score):
    x, y = make_clusters()
    assert score(x, y) > score(x + np.random.default_rng(1).normal(size=x.shape), y)


@pytest.mark.parametrize("score", [logme, parc])
def test_dead_units_change_nothing(score):
    x, y = make_clusters()
    assert score(np.pad(x, [(0, 0), (2, 3)]), y) == pytest.approx(score(x, y))


@each_score
def test_forms_of_input_agree(score):
    x, y = make_clusters()
    x = x.astype(np.float32)
    tensor = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    for same in [(tensor, torch.tensor(y)), (x.tolist(), 2 * y + 1), (x, np.eye(3)[y])]:
        assert score(*same) == pytest.approx(score(x, y))
    assert torch.equal(tensor, torch.tensor(x).double())


@each_score
@pytest.mark.parametrize("constant", [0.0, 0.3])
def test_a_collapsed_network_scores_below_a_working_one(score, constant):
    x, y = make_clusters()
    assert -np.inf < score(np.full_like(x, constant), y) < score(x, y) < score(np.eye(3)[y], y)


def test_transfer_score_of_a_collapsed_network():
    x, _ = make_clusters()
    assert -np.inf < transfer_score(0 * x, np.eye(3, 6)) < transfer_score(x, np.eye(3, 6))


def score_with_sklearn(model, x, y, folds, scoring):
    split = PredefinedSplit(create_permutation(len(y), 0).numpy() % folds)
    return cross_val_score(model, x, y, cv=split, scoring=scoring).mean()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("folds", [5, 10])
def test_cross_validation_of_classifiers_matches_scikit_learn(device, folds):
    x, y = make_clusters(rows=200)
    pool = {"all": x, "half": x[:, :3], "scaled": x * np.logspace(-2, 2, 6)}
    strength = 0.5 * (200 - 200 / folds) ** 0.5
    logistic = LogisticRegression(alpha=strength, l1_ratio=1, solver="saga", tol=1e-6)
    model = make_pipeline(StandardScaler(), logistic)
    expected = {key: score_with_sklearn(model, f, y, folds, "accuracy") for key, f in pool.items()}
    on_device = {key: torch.tensor(f, device=device) for key, f in pool.items()}
    assert expected["all"] > expected["half"] + 0.03
    assert cross_validation(on_device, y, folds, penalty=0.5) == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize("intercept", [True, False])
def test_cross_validation_of_regressors_matches_scikit_learn(intercept):
    x, y = make_clusters(rows=200)
    targets = 3 * x[:, 0] - x[:, 4] + np.cos(y)
    model = Lasso(0.5 / 160**0.5 / 2, fit_intercept=intercept, tol=1e-10)
    expected = [
        score_with_sklearn(model, f, targets, 5, "neg_mean_squared_error") for f in (x, x[:, 1:])
    ]
    options = {"penalty": 0.5, "intercept": intercept, "standardise": False}
    masks = [np.ones((1, 6)), np.arange(6)[None]]
    for actual in (
        cross_validation([x, x[:, 1:]], targets, **options),
        cross_validation([x, x], targets, masks=masks, **options),
    ):
        assert list(actual.values()) == pytest.approx(expected, rel=2e-3)


def test_cross_validation_does_not_overrate_a_wide_candidate():
    y = torch.arange(120) % 2
    noise = torch.randn(120, 200)
    assert cross_validation([noise], y, 10)[0] < 0.65
    assert cross_validation([noise + y[:, None]], y, masks=[torch.ones(3, 200)])[0] > 0.9


X, Y = make_clusters()


@pytest.mark.parametrize("score", [logme, sfda, parc, lambda x, y: cross_validation([x], y)])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[:, 0], Y, "must be a matrix"),
        (X[None], Y, "must be a matrix"),
        (X[:0], Y[:0], "must be a matrix"),
        (X, Y[1:], "lengths differ"),
        (X, 1, "lengths differ"),
        (np.where(X > 1, np.nan, X), Y, "features.* NaN"),
        (X, np.where(Y, Y, np.nan), "y has NaN"),
        (X, 0 * Y, "only one class"),
        (X, np.where(Y, Y, -100), "out of range"),
    ],
)
def test_bad_data_is_rejected(score, x, y, message):
    with pytest.raises(ValueError, match=message):
        score(x, y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sfda(X, X[:, 0]), "whole numbers"),
        (lambda: parc(X, softmax(X, 1)), "one label per row"),
        (lambda: parc(X, Y, rows=2), "rows must be"),
        (lambda: parc(X, Y, seed=0.5), "seed must be"),
        (lambda: parc(X, np.arange(150)), "equal and differing"),
        (lambda: logme(X, Y.astype(float)), "ambiguous"),
        (lambda: logme(X, Y, task="ranking"), "task must be"),
        (lambda: transfer_score(X, np.ones((1, 6))), "weight must be a matrix"),
        (lambda: transfer_score(X, np.ones((6, 3))), r"must be \(K, 6\)"),
        (lambda: transfer_score(X, np.ones((3, 6)), np.ones(2)), r"must be \(K, 6\)"),
        (lambda: transfer_score(X[:19], np.ones((3, 6))), "too few rows"),
        (lambda: cross_validation([], Y), "no candidates"),
        (lambda: cross_validation({"a": X, "b": X[1:]}, Y), "'b' has 149 rows"),
        (lambda: cross_validation([X], Y, 1), "folds must be"),
        (lambda: cross_validation([X], Y, 151), "folds must be"),
        (lambda: cross_validation([X], Y, penalty=-1), "penalty must be"),
        (lambda: cross_validation([X], Y, masks={"a": np.ones((3, 6))}), "same keys"),
        (lambda: cross_validation([X], Y, masks=[np.ones((2, 6))]), r"not \(3, 6\)"),
    ],
)
def test_bad_options_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
