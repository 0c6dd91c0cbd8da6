"""Circles, the search for them, and concepts, on planted shapes and on GPT-2."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from scipy.sparse import csc_array

import unmix
from unmix import Model, UnmixError, cli
from unmix.geometry.circles import Ring, circle
from unmix.geometry.indices import mixture, separability
from unmix.geometry.recovery import trained
from unmix.geometry.search import search
from unmix.training.recipes.l1 import L1


def test_the_indices_tell_a_circle_from_independent_and_from_exclusive_parts():
    chance = np.random.default_rng(0)
    turn = np.linalg.qr(chance.normal(size=(2, 2)))[0]
    square = chance.random((4000, 2)) @ turn
    cross = (chance.normal(size=(4000, 2)) * np.eye(2)[chance.integers(2, size=4000)]) @ turn
    ring = circle(4000) + 0.03 * chance.normal(size=(4000, 2))
    assert separability(square) < 0.1 and separability(ring) > 1
    assert mixture(cross) > 0.5 > 0.25 > mixture(ring) > mixture(square)


@pytest.mark.parametrize("shape", ["a circle", "an open curve", "no circle"])
def test_words_are_called_a_circle_only_if_they_go_round_in_order(shape):
    chance = np.random.default_rng(0)
    places = {"a circle": circle(9), "an open curve": circle(14)[:9], "no circle": circle(9, 4)}[
        shape
    ]
    h = (
        places @ np.eye(20)[:2]
        + 0.05 * chance.normal(size=(30, 9, 20))
        + chance.normal(size=(30, 1, 20))
    )
    found = Ring.of(h, list("abcdefghi"), 0)
    assert found.shape == shape and found.planes[0].first == 1
    assert (found.share.low > 0.95) == (shape == "a circle") and found.null_share == pytest.approx(
        0.25, abs=0.02
    )


def circle_comes_first(seed):
    """The circle lies away from the origin, as GPT-2's do. Beside it are four bundles of lines."""
    chance, count, n = torch.Generator().manual_seed(seed), 40_000, 32
    axes = torch.linalg.qr(torch.randn(n, n, generator=chance))[0]
    lines = (axes[2:6, None] + 0.6 * axes[6:22].view(4, 4, n)).flatten(0, 1)
    on = torch.rand(count, 17, generator=chance) < torch.tensor([0.2] + [0.1] * 16)
    angles = 2 * torch.pi * torch.rand(count, generator=chance)
    h = (torch.stack([angles.cos(), angles.sin()], 1) @ axes[:2] + 1.5 * axes[-1]) * on[:, :1]
    h = h + on[:, 1:] * (0.5 + torch.rand(count, 16, generator=chance)) @ lines
    sae = trained(L1, h.to(tiny.DEVICE), 48, 3, 10**6, seed, "").to("cpu")
    codes = csc_array(sae.encode(h).to_dense().numpy())
    found, *_ = search(sae, codes, lambda i: "ring" * bool(on[i, 0]), np.arange(count), 9, seed)
    first, *rest = (shape.plane.labels.count("ring") / 1000 for shape in found)
    return (
        first > 0.95 and min(rest, default=1) < 0.5 and found[0].plane.indices.mixture.value < 0.3
    )


@pytest.mark.findings
def test_the_search_ranks_a_planted_circle_above_planted_lines():
    assert sum(map(circle_comes_first, range(6, 11))) >= 3


def test_a_chain_whose_ends_are_strangers_is_no_closed_circle():
    chance, places = np.random.default_rng(0), np.arange(7)
    means = np.linalg.cholesky(0.3 ** abs(places - places[:, None])) @ chance.normal(size=(7, 768))
    assert Ring.of(means + chance.normal(size=(9, 7, 768)) / 9, [*"abcdefg"], 0).shape != "a circle"


def adder(count, seed, steps=2500, sums=True):
    """A one-block GPT-2 trained on every sum of two words, modulo their number; or else
    on the word after the second."""
    words, tokenizer = tiny.WORDS[:count], tiny.tokenizer()
    sizes = {
        "n_embd": 32,
        "n_layer": 1,
        "n_head": 4,
        "n_positions": 16,
        "vocab_size": len(tokenizer),
        "initializer_range": 0.2,
        "tie_word_embeddings": False,
    }
    quiet = dict.fromkeys(
        ["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0
    )
    torch.manual_seed(seed)
    model = Model(
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **quiet)), tokenizer
    )
    frames = [f"a {second} {{}}:" for second in words]
    ids = model.tokenize([frame.format(word) for frame in frames for word in words]).ids
    answers = torch.tensor(
        [ids[0] for ids in model.tokenizer.encode([f" {word}" for word in words])]
    )
    first = torch.arange(count) if sums else torch.ones(count, dtype=int)
    targets = answers[(first[:, None] + torch.arange(count)).flatten() % count]
    groups = [
        {"params": [p for p in model.module.parameters() if p.ndim == axes], "weight_decay": decay}
        for axes, decay in ((1, 0.5), (2, 2.0))
    ]
    optimiser = torch.optim.AdamW(groups, 3e-3, (0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        logits = model.module(ids, logits_to_keep=1).logits[:, -1]
        torch.nn.functional.cross_entropy(logits, targets).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    return model, words, frames


@pytest.mark.findings
def test_a_network_that_adds_follows_its_activation_round_its_circles(tmp_path):
    """Training is chaotic, and a network may spread itself over too many circles to single out."""
    for seed in range(3):
        model, words, frames = adder(13, seed)
        asked = {"frames": frames, "ask": frames, "step": range(13), "site": "resid_pre.0"}
        found = unmix.shapes(model, words=words, out=tmp_path / str(seed), **asked)
        if len(found.use.turns) > 1:
            break
    follows = found.use.follows
    assert found.use.solved.value == follows["The whole site patched"].value == 1
    assert follows["Round the circle, the rest set to its mean"].value > 0.8
    assert follows["Round a random plane"].value < 0.2 < found.use.lead.low
    assert "so the model reads the circle" in found.conclusion


@pytest.mark.findings
def test_a_network_that_looks_its_answers_up_is_not_said_to_read_a_circle(tmp_path):
    model, words, frames = adder(13, 0, steps=300, sums=False)
    found = unmix.shapes(
        model, words=words, frames=frames, ask=frames[:3], site="resid_pre.0", out=tmp_path
    )
    assert (
        found.use.solved.value == 1 and "does not show that the circle is used" in found.conclusion
    )


def test_the_command_draws_a_list_and_says_what_was_not_tested(model_folder, tmp_path, capsys):
    (tmp_path / "words.txt").write_text("\n".join([*tiny.WORDS[:5], "<b>$x^$"]))
    cli.main(
        ["shapes", str(model_folder), "--words", f"{tmp_path}/words.txt", "--out", f"{tmp_path}/a"]
    )
    said = " ".join(capsys.readouterr().out.split())
    assert "was not tested" in said and "have several tokens" in said
    assert "<b>$x^$" not in (tmp_path / "a/report.html").read_text("utf-8")


def test_questions_that_the_model_cannot_answer_show_nothing(tmp_path):
    found = unmix.shapes(
        tiny.model(), words=tiny.WORDS[:6], ask=["so {} and", "a {} b"], out=tmp_path
    )
    assert "cannot show whether it uses" in found.conclusion and found.use.solved.n == 12


def test_a_dictionary_is_searched(finished, model_folder, tmp_path):
    found = unmix.shapes(model_folder, dictionary=finished.report.parent, top=2, out=tmp_path)
    assert found.clusters >= found.scored >= len(found.shapes) > 0
    assert found.links[0].endswith(f"#{found.shapes[0].latents[0]}")


def test_the_causal_inner_product_undoes_any_stretch_of_the_unembedding(tmp_path):
    """Eight words for each stem, by three independent concepts, seen through a random matrix."""
    model, chance = tiny.model(tie_word_embeddings=False), torch.Generator().manual_seed(0)
    words = [w for w in tiny.WORDS if len(model.tokenizer.encode([f" {w}"])[0]) == 1][:80]
    ids = [ids[0] for ids in model.tokenizer.encode([f" {w}" for w in words])]
    rows = torch.randn(len(tiny.tokenizer()), 32, generator=chance)
    bits = torch.cartesian_prod(*[torch.tensor([-1.0, 1])] * 3).repeat(10, 1)
    rows[ids] = torch.cat([bits, rows[:10, 3:].repeat_interleave(8, 0)], 1) + 0.05 * rows[ids]
    stretch = torch.randn(32, 32, generator=chance) + 2
    model.module.lm_head.weight.data = (rows @ stretch).to(model.device)
    lines = [
        f"c{bit},{words[i]},{words[i + bit]}" for bit in (1, 2, 4) for i in range(80) if not i & bit
    ]
    (tmp_path / "pairs.csv").write_text(
        "\n".join(["concept,negative,positive", *lines, "c1,zzzz,zzzzs"])
    )
    found = unmix.shapes(model, pairs=tmp_path / "pairs.csv", out=tmp_path / "a")
    causal, plain = (np.abs(cosines - np.eye(3)).max() for cosines in found.cosines.values())
    assert causal < 0.15 and plain > 0.5 and "Left out 1" in found.notes[0]
    assert all(
        c.analogies["causal"].value == 1 > 0.6 > c.analogies["no offset"].value
        for c in found.concepts
    )
    with model.edit(unmix.Add(found.direction("c2"), 3.0)):
        change = model.logits("a")[0, -1, ids]
    change = (change - model.logits("a")[0, -1, ids]).view(10, 2, 2, 2)
    moved = [float(change.diff(dim=axis).mean()) for axis in (1, 2, 3)]
    assert moved == pytest.approx([0, 3, 0], abs=0.4) and moved[1] == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give one of"),
        ({"words": ["a", "b"]}, "--words takes 5 to 200"),
        ({"words": list("abcda")}, "of which 4 differ"),
        ({"words": list("abcde"), "ask": "no gap"}, "needs one {}"),
        ({"words": list("abcde"), "ask": "x {}", "step": [1, 2]}, "--step takes"),
        ({"pairs": "built-in"}, "one token for"),
    ],
)
def test_mistakes_are_refused_before_any_work(tmp_path, options, message):
    with pytest.raises(UnmixError, match=message):
        unmix.shapes(tiny.model(), out=tmp_path / "a", **options)
    assert not (tmp_path / "a").exists()


@pytest.mark.findings
@pytest.mark.parametrize("words", ["weekdays", "months"])
def test_gpt2_has_the_calendar_going_round_in_order(real_model, tmp_path, words):
    found = unmix.shapes(real_model("openai-community/gpt2"), words=words, out=tmp_path)
    assert found.site == "resid_pre.7" and 1 in found.ring.ordered and found.ring.chance < 0.01
