"""Patching, erasure and attribution against plain loops and known answers."""

import json

import numpy as np
import planted
import pytest
import tiny
import torch
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

import unmix
from unmix import Apply, Direction, Patch, Site, UnmixError, cli
from unmix.causal import maps
from unmix.causal.attribution import Attribution
from unmix.causal.erasure import Erasers, removed
from unmix.causal.matching import correlation
from unmix.causal.subspace import _patched, orthonormal
from unmix.causal.task import Decision, Interchange, Task, halves, read_interchanges
from unmix.core.edits import Places
from unmix.steering.material import Style

W = [f" {word}" for word in tiny.WORDS]
PAIRS = [
    Interchange(W[0] + W[1] + W[2] + W[3], W[0] + W[9] + W[2] + W[3], W[4], W[5]),
    Interchange(W[6] + W[7], W[8] + W[7], W[5], W[4]),
    Interchange(W[1] + W[2] + W[3] + W[4], W[7] + W[3] + W[4], W[6], W[7]),
]
REFERENCE = [
    ("When", "John", "Mary", "shops", "the bag"),
    ("When", "Tom", "James", "park", "the ball"),
    ("When", "Dan", "Sid", "shops", "an apple"),
    ("After", "Martin", "Amy", "park", "a drink"),
]


def reference_pairs():
    template, found = "{} {} and {} went to the {}, {giver} gave {} to", []
    for row in REFERENCE:
        for other, giver in (row[1:3], row[2:0:-1]):
            found.append((*(template.format(*row, giver=g) for g in (giver, other)), other, giver))
    return found


def by_hand(model, pair, site, change):
    """One pair, unpadded, with `change(h, source)` done in place."""
    source = model.capture(pair.source, site)

    def patched(h):
        change(h := h.clone(), source)
        return h

    with model.edit(Apply(site, patched)):
        logits = model.logits(pair.base)[0, -1]
    first, second = (ids[0] for ids in model.tokenizer.encode(pair[2:]))
    return float(logits[first] - logits[second])


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2"])
def test_maps_equal_patching_one_cell_at_a_time(family):
    model, kinds = tiny.model(family), ["resid_pre", "resid_post", "mlp_out", "heads"]
    task = Task.of(Style(model, False), PAIRS)
    *found, heads = maps.patch_maps(model, task, kinds, maps.unpatched(model, task).base)
    size, usable = model.width("heads.0") // 4, [5, 3, 2]
    for layer, i in np.ndindex(3, len(PAIRS)):
        for kind, values in zip(kinds, found, strict=False):
            assert np.isnan(values[layer, : -usable[i], i]).all()
            for back in range(-usable[i], 0):
                expected = by_hand(
                    model,
                    PAIRS[i],
                    f"{kind}.{layer}",
                    lambda h, s, back=back: h[:, back].copy_(s[:, back]),
                )
                assert values[layer, back, i] == pytest.approx(expected, abs=1e-4)
        own = slice(None), slice(-usable[i], None), slice(size, 2 * size)
        expected = by_hand(
            model, PAIRS[i], f"heads.{layer}", lambda h, s, own=own: h[own].copy_(s[own])
        )
        assert heads[layer, 1, i] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("position", [-1, -2])
@pytest.mark.parametrize(
    "site", [Site("resid_post", 0), Site("mlp_hidden", 1), Site("transformer.h.1.ln_2")]
)
def test_a_subspace_patch_is_the_formula(site, position):
    model = tiny.model()
    basis = orthonormal(torch.randn(2, model.width(site))).to(model.device)
    (found,) = _patched(model, Task.of(Style(model, False), PAIRS), site, position, [basis])

    def change(h, source):
        h[:, position] += (source[:, position] - h[:, position]) @ basis.T @ basis

    assert found == pytest.approx([by_hand(model, pair, site, change) for pair in PAIRS], abs=1e-4)


def test_a_patch_acts_on_the_prompt_in_generation_too():
    model, (base, source, *_) = tiny.model(), PAIRS[0]
    with model.edit(Patch("resid_pre.0", model.capture(source, "resid_pre.0"))):
        found = model.generate(base, max_new_tokens=5)
    assert found == model.generate(source, max_new_tokens=5)


def test_answers_are_compared_where_they_first_differ():
    style = Style(tiny.model(), False)
    (a,), (b,), (c,) = style.model.tokenizer.encode(W[:3])
    assert Decision.of(style, "x", [tiny.WORDS[0], tiny.WORDS[1]]) == ([], [a, b], False)
    assert Decision.of(style, "x", [W[0] + W[1], W[0] + W[2] + W[0]]) == ([a], [b, c], True)
    assert style.model.tokenizer.text(Decision.of(style, "1+1=", "23").tokens) == "23"
    assert style.model.tokenizer.text(Decision.of(style, "1732 to 17", "41").tokens) == "41"
    assert Decision.of(style, "x ->", tiny.WORDS[:2]).tokens == [a, b]
    with pytest.raises(UnmixError, match="one begins with the other"):
        Decision.of(style, "x", [W[0], W[0] + W[1]])


def test_pairs_are_read_as_people_save_them_and_halved_without_a_shared_prompt(tmp_path):
    (tmp_path / "a.csv").write_text(
        "My pairs\nBase;Source;Base answer;SOURCE_ANSWER\na;b;c;d\n;;;\n"
    )
    assert read_interchanges(tmp_path / "a.csv") == [("a", "b", "c", "d")]
    pairs = [Interchange(f"p{i // 2}", f"q{i // 4}", "a", "b") for i in range(80)]
    first, second = ({prompt for pair in side for prompt in pair[:2]} for side in halves(pairs, 0))
    assert len(first) == len(second) == 30 and not first & second
    with pytest.raises(UnmixError, match="--heldout"):
        halves([Interchange("hub", f"q{i}", "a", "b") for i in range(80)], 0)


def test_the_command_maps_where_the_answer_comes_from(tmp_path, capsys):
    model, pairs = planted.network("memorised", 0), planted.pairs("memorised", 12, 0)
    found = unmix.patch(model, pairs=[*pairs, ("a1 b1 is", *pairs[1][1:])], out=tmp_path)
    stream, heads = found.maps
    effects = np.array([[e.value for e in row] for row in stream.effects])
    assert effects[0, -2] > 0.9 and effects[1, -1] > 0.9 and np.abs(effects).sum() < 2.3
    assert [stream.effects[0][i].n for i in (1, -1)] == [
        12,
        13,
    ] and "differ in length" in found.notes[0]
    assert heads.effects[0][0].value > 0.9 > 0.01 > abs(heads.effects[1][0].value)
    cli.main(["report", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["report"] == str(found.report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": planted.pairs("memorised", 40, 0)}, "does not do this task"),
        ({"pairs": [("a", "a", "b", "c")]}, "two different prompts"),
        ({"das": 1}, "go together"),
        ({"maps": "resid"}, "--maps takes"),
        (
            {"pairs": planted.pairs("used", 9, 0), "direction": planted.bridge(), "position": -7},
            "before the start",
        ),
    ],
)
def test_a_patch_that_would_mean_nothing_is_refused(tmp_path, options, message):
    with pytest.raises(UnmixError, match=message):
        unmix.patch(planted.network("used", 0), out=tmp_path, **options)


def test_the_example_task_learns_and_tests_on_different_words():
    model = tiny.model()
    learned, tested = (unmix.ioi(model, 300, learning=side) for side in (True, False))
    assert len(set(learned)) == len(set(tested)) == 300
    assert not {p.base_answer for p in learned} & {p.base_answer for p in tested}
    for pair in tested[:9] + unmix.ioi(model, 9, counterfactual=True):
        assert (pair.base.count(pair.base_answer), pair.base.count(pair.source_answer)) == (1, 2)


def classes(rows, width, count):
    chance = torch.Generator().manual_seed(0)
    y = torch.arange(rows) % count
    x = torch.randn(rows, width, generator=chance) + torch.randn(count, width, generator=chance)[y]
    return x @ torch.randn(width, width, generator=chance) + 5, y


def erased(erase, x):
    return erase(x[None], Places(torch.ones(1, len(x), dtype=torch.bool), None, None))[0]


@pytest.mark.parametrize("count", [2, 3])
def test_after_leace_no_linear_probe_beats_a_constant(count):
    x, y = classes(3000, 12, count)
    after = erased(erase := unmix.leace(x, y, "resid_pre.1"), x)
    assert len(erase.direction.write) == count - 1
    assert LogisticRegression(max_iter=999).fit(x, y).score(x, y) > 0.9
    assert LogisticRegression(max_iter=999).fit(after, y).score(after, y) < 1 / count + 0.04
    assert_close(after[y == 0].mean(0), after[y == 1].mean(0), atol=1e-3, rtol=0)
    assert_close(erased(erase, after), after, atol=1e-3, rtol=0)
    # Projecting the same gaps out also equalises the means, with a larger change.
    assert removed(erase, x) < removed(
        Erasers(x, Site("resid_pre", 1)).flattening(erase.direction), x
    )


def test_leace_from_few_examples_does_not_turn_new_ones_into_noise():
    x, y = classes(2060, 200, 2)
    erase = unmix.leace(x[:60], y[:60], "resid_pre.1")
    assert removed(erase, x[60:]) < 1.5 * removed(erase, x[:60])


def test_a_random_erasure_has_the_same_rank_and_variance_and_spares_the_concept():
    chance = torch.Generator().manual_seed(0)
    y = torch.arange(900) % 3
    x = torch.randn(900, 30, generator=chance) * torch.logspace(-1, 1, 30)
    x[:, 10:13] += 3 * torch.eye(3)[y]
    erasers = Erasers(x, Site("resid_pre", 1))
    null = erasers.like(erase := erasers.leace(y), x, chance)
    assert len(null.direction.write) == 2 and removed(null, x) == pytest.approx(
        removed(erase, x), rel=0.01
    )
    after = erased(null, x)
    assert_close(after[y == 0].mean(0), x[y == 0].mean(0), atol=1e-3, rtol=0)


def test_a_correlations_interval_covers():
    chance, covered = np.random.default_rng(0), 0
    for _ in range(300):
        x = chance.normal(size=80)
        y = 0.6 * x + 0.8 * chance.normal(size=80)
        found = correlation(x.repeat(2), y.repeat(2), np.arange(80).repeat(2))
        covered += found.low <= 0.6 <= found.high
    assert 0.9 <= covered / 300 <= 0.99


@pytest.mark.parametrize("transcodes", [False, True])
def test_where_the_model_is_linear_attribution_equals_ablation(transcodes):
    model, writes = planted.network("used", 0), Site("mlp_out", 1)
    origin = {"site": Site("mlp_in", 1), "output_site": writes} if transcodes else {"site": writes}
    sae = tiny.dictionary(n=planted.WIDTH, **origin)
    prompts = model.tokenizer.encode(["a1 f1 f2 b3 is", "a2 b2 is"])
    job = Attribution(model, sae, [[0, *ids] for ids in prompts], np.array([[3, 4], [4, -1]]))
    found = job.estimated()
    latents = list(found.where)
    falls = found.differences - job.under(
        [*(unmix.Clamp(sae, i, 0.0) for i in latents), unmix.Splice(sae)]
    )
    assert 4 <= len(latents) <= 8 and np.abs(falls).min(1).max() > 0.01
    np.testing.assert_allclose(falls[:-1].T, found.latents.toarray()[:, latents], atol=1e-3)
    np.testing.assert_allclose(falls[-1], found.error, atol=1e-3, rtol=1e-4)


def test_attribute_ranks_latents_ablates_them_and_links_their_pages(
    finished, model_folder, tmp_path, capsys
):
    run, model, prompt = finished.report.parent, unmix.Model.load(model_folder), "".join(W[:6])
    cli.main(["attribute", str(run), prompt, "--top", "3", "--out", str(tmp_path), "--json"])
    found, sae = json.loads(capsys.readouterr().out), unmix.Dictionary.load(run)
    sizes = [abs(cause["estimated"]["value"]) for cause in found["causes"]]
    assert sizes == sorted(sizes, reverse=True) and len(sizes) == 3
    first, before = found["causes"][0], model.logits(prompt)[0, -1]
    with model.edit(unmix.Clamp(sae, first["latent"], 0.0)):
        change = before - model.logits(prompt)[0, -1]
    assert first["ablated"]["value"] == pytest.approx(
        float(change[before.argmax()] - change.mean()), abs=1e-4
    )
    assert first["link"] == f"{finished.report.as_uri()}#{first['latent']}"
    assert f"report.html#{first['latent']}" in (tmp_path / "report.html").read_text("utf-8")


def test_a_direction_is_saved_and_can_be_generated_with(tmp_path):
    model = tiny.model()
    (direction := Direction.along(torch.arange(32.0), "resid_post.0")).save(tmp_path)
    assert_close(Direction.load(tmp_path).write, direction.write)
    first, second = (
        unmix.generate(model, "a", edit=e, max_new_tokens=3) for e in (tmp_path, direction)
    )
    assert first.samples == second.samples


def test_gpt2s_logit_difference_on_the_reference_prompts(real_model):
    model = real_model("openai-community/gpt2")
    found = maps.unpatched(
        model, Task.of(Style(model, False), read_interchanges(reference_pairs()))
    )
    expected = [3.202, 3.337, 2.709, 3.797, 1.720, 5.281, 2.601, 5.767]
    assert found.base == pytest.approx(expected, abs=1e-3)
    assert [found.base.mean(), found.source.mean()] == pytest.approx([3.5519, -3.5519], abs=2e-4)


@pytest.mark.findings
@pytest.mark.parametrize(
    ("site", "verdict"), [("mlp_hidden.8", "illusion"), ("resid_post.8", "not tested")]
)
def test_gpt2s_mlp_subspace_is_an_illusion_and_its_stream_flips_the_answer(
    real_model, tmp_path, site, verdict
):
    model = real_model("openai-community/gpt2")
    found = unmix.patch(
        model, das=1, site=site, counterfactual=True, examples=256, out=tmp_path
    ).subspace
    assert found.verdict == verdict
    if site == "resid_post.8":
        assert found.own.difference.high < 0 and found.whole.difference.value < 0.5
    else:
        assert abs(found.whole.effect.value) < 0.1 < found.own.effect.low
