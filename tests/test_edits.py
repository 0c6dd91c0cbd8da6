"""Edits: the worked example, the invariants on every family, and the files that hold them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

import unmix
from unmix import Ablate, Add, Apply, Clamp, Direction, Edit, Site, UnmixError
from unmix.core.edits import AddInTurn, ForRows
from unmix.inputs import endings
from unmix.inputs.endings import NOTHING
from unmix.steering.material import Style

TEXTS = ["a long text with many tokens", "short"]
CHAT = [{"role": "user", "content": "hi"}]
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


@pytest.fixture(params=tiny.DECODERS, scope="module")
def model(request):
    return tiny.model(request.param)


def direction(site="resid_post.0", seed=0, rank=1):
    vectors = torch.randn(rank, tiny.N, generator=torch.Generator().manual_seed(seed))
    return replace(Direction.along(vectors[0], site), write=vectors)


def everything():
    """One of each kind, at once."""
    clamp = Clamp(tiny.dictionary(site=Site("resid_pre", 2)), 3, 0.5)
    limited = Add(direction()).at("reply") + Add(direction(seed=1)).at([1, -2]) + clamp.at("prompt")
    return (
        limited + AddInTurn(direction(seed=2, rank=9)) + Ablate(direction(seed=3), everywhere=True)
    )


def test_the_worked_example():
    model = tiny.model()
    table, marks = model.module.get_input_embeddings().weight.data, (5, 6, 7)
    model.module.transformer.wpe.weight.data.zero_()
    table[marks, :] = 0
    table[marks, :2] = table.new_tensor([[4, 5], [1, 1], [2, 1]])
    texts = [model.tokenizer.pieces([mark])[0] for mark in marks]
    r = unmix.mean_difference(model, texts[:1], texts[1:2], "resid_pre.0")
    assert r.write[0, :2].tolist() == [3, 4] and r.write.norm() == 5
    assert float(r(model.capture(texts[0], r.site))[0, -1]) == pytest.approx(0.5)
    for edit, text, expected in ((Ablate(r), texts[2], [0.8, -0.6]), (Add(r), texts[1], [4, 5])):
        with model.edit(edit):
            assert model.capture(text, r.site)[0, -1, :2].tolist() == pytest.approx(
                expected, abs=1e-5
            )


def test_batched_equals_single_with_either_padding(model):
    with model.edit(everything()):
        alone = model.logits(TEXTS[1])[0]
        assert_close(model.logits(TEXTS)[1, : len(alone)], alone, **CLOSE)
        left = model.tokenize(TEXTS, for_generation=True)
        assert_close(model.logits(left)[1, -len(alone) :], alone, **CLOSE)
        new = model.continue_ids(TEXTS, 4, 1.0, streams=[7, 3])[1]
        assert new == model.continue_ids(TEXTS[1], 4, 1.0, streams=[3])[0]


def test_there_is_one_bos_in_chats_too(model):
    for style in (Style(model, True), Style(model, False)):
        for prompt in ("hi", "<s>hi" * (not style.chat) or CHAT):
            ids = style.prompt(prompt)
            assert ids[0] == 0 and ids.count(0) == 1


@pytest.mark.parametrize("prompts", [TEXTS, [CHAT]])
def test_cached_generation_equals_uncached_and_scoring(model, prompts, monkeypatch):
    tokens = model.tokenize(prompts, for_generation=True)
    with model.edit(edit := everything()):
        cached = model.continue_ids(prompts, 5)
        options = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
        plain = model.module.generate(tokens.ids, attention_mask=tokens.mask.long(), **options)
        monkeypatch.setattr(model.module.generation_config, "use_cache", False)
        assert model.continue_ids(prompts, 5) == cached
    assert plain[0, tokens.ids.shape[1] :][: len(cached[0])].tolist() == cached[0]
    (batch,) = endings.batches(model, [(tokens.ids[0].tolist(), cached[0])], [edit])
    assert batch.log_probabilities(edit).argmax(1).tolist() == cached[0]


def test_the_first_new_token_is_steered(model):
    vector = model.module.get_output_embeddings().weight[77].detach()
    with model.edit(Add(Direction.along(vector, "resid_post.2"), 1e4).at("reply")):
        assert model.continue_ids(TEXTS, 1) == [[77], [77]]
        steered = model.logits(TEXTS[0])
    assert torch.equal(steered[:, :-1], model.logits(TEXTS[0])[:, :-1])


def test_strength_zero_is_the_baseline(model):
    expected = model.logits(TEXTS), model.generate(TEXTS, max_new_tokens=3, temperature=1)
    with model.edit((Add(direction()).at("reply") + AddInTurn(direction(rank=3))).scaled(0)):
        assert torch.equal(model.logits(TEXTS), expected[0])
        assert model.generate(TEXTS, max_new_tokens=3, temperature=1) == expected[1]


def test_a_hook_that_never_fires_is_an_error(model):
    idle = Apply(model.sites.family.blocks, lambda h: h).at("reply")
    for run in (model.logits, lambda text: model.generate(text, max_new_tokens=1)):
        with pytest.raises(UnmixError, match="never reached"), model.edit(idle):
            run("a")


def test_sharing_layers_and_prompts_changes_no_score(model):
    first, second = (model.tokenize(text).ids[0].tolist() for text in TEXTS)
    pairs = [(first, [5, 6, 7]), (second, [8]), (first, [9, 10]), (second, []), (first, [9, 11])]
    added = [Add(direction(site)) for site in ("resid_post.0", "heads.1", "resid_post.2")]
    added[1] = Add(Direction.along(torch.ones(model.width("heads.1")), "heads.1"))
    for positions in ("all", "reply"):
        edits = [NOTHING, *(edit.at(positions) for edit in added)]
        for edit, found in zip(edits, endings.summed_losses(model, pairs, edits), strict=True):
            for (prompt, ending), loss in zip(pairs, found, strict=True):
                whole = prompt + ending
                at = range(len(prompt) - 1 if positions == "reply" else 0, len(whole))
                with model.edit(getattr(edit, "edit", edit).at(at)):
                    logs = model.logits(whole)[0].log_softmax(1)
                expected = -sum(
                    float(logs[i - 1, whole[i]]) for i in range(len(prompt), len(whole))
                )
                assert loss == pytest.approx(expected, abs=2e-3)


def test_many_edits_in_one_batch_act_as_each_does_alone():
    model, edits = tiny.model(), [NOTHING, everything(), Add(direction(), 3.0)]
    prompts = [model.tokenize(text).ids[0].tolist() for text in TEXTS]
    jobs = [(edit, prompt, i) for edit in edits for i, prompt in enumerate(prompts)]
    together = list(endings.continued(model, jobs, 5, 1.0, 0))
    for i, edit in enumerate(edits):
        with model.edit(edit):
            assert together[2 * i : 2 * i + 2] == model.continue_ids(TEXTS, 5, 1.0)
    assert together[0] != together[2] != together[4]


def test_reading_a_common_beginning_once_changes_nothing(model):
    prompts = [list(range(20, 32)) + rest for rest in ([5], [6, 7, 8, 9], [6, 8])]
    edits = [NOTHING, Add(direction(), 2.0).at("reply"), AddInTurn(direction(rank=14)).at("prompt")]
    jobs = [(edit, prompt, i) for edit in edits for i, prompt in enumerate(prompts)]
    read = []
    with model.module.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: read.append(ids[0].numel())
    ):
        shared = list(endings.continued(model, jobs, 4, 1.0, 0, share=True))
    assert shared == list(endings.continued(model, jobs, 4, 1.0, 0))
    assert read[:2] == ([144, 9] if model.module.config.model_type == "gpt_neo" else [36, 36])
    pairs = list(zip(prompts, shared, strict=False))
    alone = [endings.Endings(model, [i], pairs, remember=False).losses().sum() for i in range(3)]
    assert endings.summed_losses(model, pairs, [NOTHING])[0] == pytest.approx(alone, abs=2e-3)


def test_samples_follow_the_models_probabilities():
    model = tiny.model()
    p = (model.logits("a")[0, -1] / 0.1).softmax(0).cpu()
    drawn = torch.tensor([ids[0] if ids else 1 for ids in model.continue_ids(["a"] * 3000, 1, 0.1)])
    assert (drawn.bincount(minlength=len(p)) / 3000 - p).abs().max() < 0.04 < p.max() / 2


def test_a_clamp_sets_its_latent_and_keeps_the_error():
    model, sae = tiny.model(), tiny.dictionary(site=Site("resid_pre", 1))
    h = model.capture(TEXTS[0], sae.site)
    z = sae.encode(h).to_dense()
    latent, error = int(z[0, -1].argmax()), h - sae.decode(z)
    z[..., latent] = 6
    with model.edit(Clamp(sae, latent, strength=3, maximum=2)):
        found = model.capture(TEXTS[0], sae.site)
    assert_close(found[:, 1:], (sae.decode(z) + error)[:, 1:], **CLOSE)
    assert torch.equal(found[:, 0], h[:, 0])


def test_ablating_everywhere_leaves_none_in_the_stream(model):
    with model.edit(Ablate(found := direction(), everywhere=True)):
        left = [found(h).abs().max() for h in model.capture(TEXTS, model.sites.layers())]
    assert max(left) < 1e-4 * found(model.capture(TEXTS, "resid_post.2")).abs().max()


def test_generate_ablates_several_directions_at_once():
    model, both = tiny.model(), direction(rank=2)
    apart = [replace(both, write=both.write[:1]), replace(both, write=both.write.sum(0, True))]
    found = unmix.generate(model, TEXTS, edit=apart, ablate=True, chat=False, max_new_tokens=9)
    with model.edit(Ablate(both, everywhere=True)):
        expected = model.generate(TEXTS, max_new_tokens=9, temperature=0.8)
    assert [sample.edited for sample in found.samples] == expected


def test_a_models_own_repetition_penalty_is_not_applied():
    model = tiny.model()
    expected = model.generate(TEXTS, max_new_tokens=9)
    model.module.generation_config.repetition_penalty = 9.0
    assert model.generate(TEXTS, max_new_tokens=9) == expected


def test_edits_are_saved_whole_and_code_is_not(tmp_path):
    model, edit = tiny.model(), everything() + Add(direction(), torch.tensor([1.0, 2.0]))
    edit.save(tmp_path)
    with model.edit(edit):
        expected = model.logits(TEXTS)
    with model.edit(Edit.load(tmp_path)):
        assert_close(model.logits(TEXTS), expected, **CLOSE)
    for unsaved in (Apply("resid_pre.0", abs), ForRows(edit, slice(1))):
        with pytest.raises(UnmixError, match="Cannot save"):
            unsaved.save(tmp_path / "other")
    tiny.dictionary().save(tmp_path / "sae.safetensors")
    with pytest.raises(UnmixError, match="holds something else"):
        Edit.load(tmp_path / "sae.safetensors")


def test_an_edit_from_another_model_site_or_width_is_refused():
    model = tiny.model()
    ours = unmix.mean_difference(model, ["a"], ["b"], "resid_post.1")
    for target, edit, message in [
        (tiny.model(seed=1), Add(ours).at("reply"), "other weights"),
        (model, Add(direction("resid_post.7")), "has no site"),
        (model, Add(direction("mlp_hidden.0")), "has width 32"),
        (model, Ablate(direction("heads.0"), everywhere=True), "not in the residual stream"),
        (tiny.encoder(), Ablate(direction(), everywhere=True), "does not know what writes"),
    ]:
        with pytest.raises(UnmixError, match=message), target.edit(edit):
            target.capture("a", "resid_post.1")
    model.module.bfloat16()
    with model.edit(Add(ours)):
        assert model.logits("a").isfinite().all()


def test_edited_weights_give_the_hooked_logits_in_plain_transformers(model, tmp_path):
    if model.sites.family.normalises_outputs:
        with pytest.raises(UnmixError, match="would be wrong"):
            unmix.export(direction(), format="ablated", out=tmp_path / "a", model=model)
        return
    tied = model.module.config.model_type in ("gpt2", "gemma", "llama")
    model = tiny.model(
        model.module.config.model_type, tie_word_embeddings=tied, attention_bias=True
    )
    for name, weight in model.module.named_parameters():
        if "bias" in name:
            weight.data.normal_(0, 0.1)
    before, edit = model.logits(TEXTS[0]), Add(direction()) + Add(direction(seed=1))
    unmix.export(edit, format="ablated", out=tmp_path / "a", model=model)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a").to(model.device)
    with model.edit(
        Ablate(replace(direction(), write=torch.cat([e.direction.write for e in edit.edits])), True)
    ):
        hooked = model.logits(TEXTS[0])
    assert_close(plain(model.tokenize(TEXTS[0]).ids).logits, hooked, **CLOSE)
    assert torch.equal(model.logits(TEXTS[0]), before) and not torch.allclose(
        before, hooked, **CLOSE
    )


def test_a_control_vector_is_numbered_by_the_block_whose_output_it_changes(tmp_path):
    model, (a, b, c) = (
        tiny.model("llama"),
        (direction(s, i) for i, s in enumerate(["resid_post.1", "resid_pre.2", "mlp_out.2"])),
    )
    edit = Add(a, 2.0) + Add(b) + Add(c).at("reply")
    done = unmix.export(edit, format="gguf", out=tmp_path / "a.gguf", model=model, strength=0.5)
    reader = gguf.GGUFReader(tmp_path / "a.gguf")
    found = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    assert_close(found, {"direction.1": a.write[0] + b.write[0] / 2, "direction.2": c.write[0] / 2})
    names = "general.architecture", "controlvector.model_hint", "controlvector.layer_count"
    assert [reader.fields[name].contents() for name in names] == ["controlvector", "llama", 2]
    assert "every position" in done.notes[-1]
    for site, message in {
        "resid_post.0": "before",
        "resid_pre.1": "before",
        "attn_out.1": "else",
    }.items():
        with pytest.raises(UnmixError, match=message):
            unmix.export(direction(site), format="gguf", out=tmp_path / "b.gguf", model=model)
    with pytest.raises(UnmixError, match="exists already"):
        unmix.export(edit, format="gguf", out=tmp_path / "a.gguf", model=model)


def test_format_1_edits_and_steering_open(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format-1-steer"), tmp_path / "steer")
    stored = json.loads((folder / "steering.json").read_text())
    assert Edit.load(folder).strength == stored["strength"]
    assert stored["conclusion"] in unmix.report(folder).read_text("utf-8")
    every = Edit.load(folder / "every-kind.safetensors").parts(lambda: [Site("resid_pre", 0)])
    kinds = [type(getattr(part, "edit", part)).__name__ for part in every]
    assert kinds == ["Add", "Add", "Clamp", "AddInTurn", "Ablate", "Splice"]
    assert every[1].positions == [1, -2] and every[2].edit.dictionary.site == Site("resid_pre", 2)
