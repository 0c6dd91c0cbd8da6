"""Toy models against exact values and known shapes, and the recovery of planted features."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import unmix
from unmix import Dictionary, UnmixError, cli
from unmix.geometry.recovery import FAMILY, Planted, Recovered
from unmix.geometry.superposition import Toys, World, best_phase, dimensionality, dropped_loss


def test_the_worked_example_is_computed(tmp_path, capsys):
    cli.main(["toy", "example", "--out", str(tmp_path), "--json"])
    found = json.loads(capsys.readouterr().out)
    losses = found["losses"]
    computed = losses["With ReLU"][10], losses["With ReLU"][50], losses["Without"][10]
    assert computed == pytest.approx((0.0165, 0.5625, 0.165)) and losses["One dropped"][
        10
    ] == pytest.approx(0.1)
    assert round(found["break_even"], 3) == 0.457 and found["dimensionality"] == pytest.approx(
        2 / 3
    )
    assert {name: round(value, 3) for name, value in found["mixtures"].items()} == {
        "Gaussian": 0.080,
        "Circle": 0.219,
    }
    assert (tmp_path / "figures/1.pdf").read_bytes().startswith(b"%PDF")


def test_features_fire_as_often_and_as_jointly_as_asked():
    world = World(torch.tensor([0.1, 0.4]), torch.ones(2, 6), [[0, 1]], [[2, 3]])
    fires = (x := world.sample(20_000, torch.Generator().manual_seed(0))) > 0
    assert (fires.float().mean(2) - world.density[:, None]).abs().max() < 0.015
    assert torch.equal(fires[:, 0], fires[:, 1]) and not (fires[:, 2] & fires[:, 3]).any()
    assert x.var(2)[:, 5].tolist() == pytest.approx(dropped_loss(world.density).tolist(), rel=0.06)


def test_theory_has_the_losses_of_its_three_solutions():
    density, importance = torch.cartesian_prod(
        torch.tensor([1, 0.3, 0.03]), torch.tensor([0.12, 8])
    ).T
    world, losses = World(density, torch.stack([importance**0, importance], 1)), []
    for weight, dropped in (([1.0, 0], [0, 1]), ([0.0, 1], [1, 0]), ([1.0, -1], [0, 0])):
        toys = Toys(
            torch.tensor(weight).expand(6, 1, 2), density[:, None] / 2 * torch.tensor(dropped)
        )
        losses.append([one.value for one in toys.loss(world, 0)])
    assert (
        np.argmin(losses, 0).tolist()
        == best_phase(density, importance).tolist()
        == [0, 1, 0, 1, 2, 2]
    )


def test_five_sparse_features_make_a_pentagon_and_dense_ones_do_not(tmp_path):
    dense, sparse = unmix.toy("sparsity", density=[0.05, 1], steps=700, out=tmp_path / "a").models
    angles = np.sort(np.degrees(np.arctan2(*sparse.weight)))
    assert (
        np.diff(angles) == pytest.approx([72] * 4, abs=8) and sparse.loss.high < sparse.baseline / 2
    )
    assert dense.stored == [0, 1] and dense.loss.value == pytest.approx(dense.baseline, rel=0.03)
    linear = unmix.toy(
        "sparsity", density=0.05, linear=True, steps=500, starts=1, out=tmp_path / "b"
    )
    assert linear.models[0].stored == [0, 1]
    recovered = unmix.toy(
        "recovery", planted=tmp_path / "a", recipe="topk", tokens="5k", out=tmp_path / "c"
    )
    assert recovered.planted == "5 features in 2 dimensions, from a toy model"


@pytest.mark.parametrize(("kind", "cosine"), [("correlated", 0), ("anticorrelated", -1)])
def test_correlated_features_are_orthogonal_and_exclusive_ones_opposite(kind, cosine):
    world = World(torch.tensor([0.1]), torch.ones(1, 4), **{kind: [[0, 1], [2, 3]]})
    unit = F.normalize(Toys.train(world, 2, steps=500, starts=12).weight[0], dim=0)
    assert [unit[:, 0] @ unit[:, 1], unit[:, 2] @ unit[:, 3]] == pytest.approx(
        [cosine] * 2, abs=0.15
    )


def test_dimensionality_of_known_shapes():
    angles = torch.arange(5) * 2 * torch.pi / 5
    weight = torch.block_diag(
        torch.stack([angles.cos(), angles.sin()]), torch.tensor([[1.0, -1, 0]])
    )
    assert dimensionality(weight).tolist() == pytest.approx([0.4] * 5 + [0.5, 0.5, 0], abs=1e-5)


def test_a_small_phase_diagram_has_all_three_phases(tmp_path):
    found = unmix.toy("phases", grid=4, steps=400, out=tmp_path)
    assert set(np.ravel(found.trained)) == {0, 1, 2} and found.agreement.value >= 0.75


@pytest.mark.parametrize("options", [{}, {"power": 1.0}, {"correlation": 0.6}, {"hierarchy": True}])
def test_planted_features_have_their_l0_and_structure(options):
    planted = Planted.of(
        128, 16, 4, **{"power": 0, "correlation": 0, "hierarchy": False} | options, seed=0
    )
    fires = planted.sample(20_000, torch.Generator().manual_seed(0)) > 0
    assert float(fires.sum(1).float().mean()) == pytest.approx(4, rel=0.03)
    rates, together = fires.float().mean(0), np.corrcoef(fires[:, [1, 2, FAMILY + 1]].T)[0]
    assert (rates[1] > 10 * rates[-1]) == ("power" in options) and abs(together[2]) < 0.03
    assert (together[1] > 0.1) == bool({"correlation", "hierarchy"} & set(options))
    assert (fires[:, 1] & ~fires[:, 0]).any() != ("hierarchy" in options)


def test_recovery_scores_a_true_dictionary_1_and_counts_what_is_missing():
    directions = torch.eye(8)
    values = Planted(directions, torch.full([8], 0.2)).sample(
        2000, torch.Generator().manual_seed(0)
    )

    def scores(rows):
        zero = torch.zeros(len(rows))
        found = Recovered.of(
            "", Dictionary(rows, zero, rows, torch.zeros(8), threshold=zero), directions, values, 0
        )
        return [found.cosine.value, found.precision.value, found.recall.value, found.fvu.value]

    assert scores(directions.flip(0)) == pytest.approx([1, 1, 1, 0])
    assert scores(directions[[0, 0, 1, 2]])[:3] == pytest.approx([3 / 8] * 3, abs=0.04)


def test_a_trained_dictionary_recovers_what_pca_reconstructs_better(tmp_path):
    options = {"features": 48, "dimensions": 24, "active": 2, "recipe": "topk", "tokens": "200k"}
    found = unmix.toy("recovery", out=tmp_path, **options)
    (topk,), pca = found.recipes, next(one for one in found.others if one.name == "PCA, every axis")
    assert topk.cosine.value > 0.9 > 0.6 > pca.cosine.high and pca.fvu.value < 1e-6
    assert "can hide wrong features" in found.conclusion


@pytest.mark.parametrize(
    ("experiment", "options", "message"),
    [
        ("pentagon", {}, "takes example, sparsity"),
        ("phases", {"features": 3}, "--features does not apply to phases"),
        ("sparsity", {"density": [0]}, "is a share"),
        ("sparsity", {"dimensions": 5}, "more --features"),
        ("sparsity", {"correlated": [[0, 9]]}, "from 0 to 4"),
        ("recovery", {"active": 400}, "Lower --active"),
        ("recovery", {"planted": "nowhere"}, "--planted takes"),
    ],
)
def test_mistakes_are_refused_before_any_work(tmp_path, experiment, options, message):
    with pytest.raises(UnmixError, match=message):
        unmix.toy(experiment, out=tmp_path / "a", **options)
    assert not (tmp_path / "a").exists()


@pytest.mark.findings
def test_the_geometry_experiment_has_its_plateaus(tmp_path):
    found = unmix.toy("geometry", out=tmp_path)
    narrow = found.counts["2/3"], found.counts["2/5"]  # rounding can tip these either way
    assert "1/2" in found.plateaus and all(on >= max(3, 1.5 * beside) for on, beside in narrow)


@pytest.mark.findings
def test_topk_and_l1_recover_512_features(tmp_path):
    found = unmix.toy("recovery", recipe=["topk", "l1"], out=tmp_path)
    assert all(one.cosine.high >= 0.99 and one.cosine.value > 0.98 for one in found.recipes)


def test_merging_correlated_features_in_a_linear_model_is_not_superposition(tmp_path):
    sets = {"correlated": ["0,1", "2,3"], "features": 4, "density": [0.3, 0.1]}
    found = unmix.toy("sparsity", linear=True, steps=600, starts=2, out=tmp_path, **sets)
    assert all(m.loss.value == pytest.approx(m.baseline, rel=0.05) for m in found.models)
