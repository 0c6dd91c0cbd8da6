"""Small GPT-2s with weights set by hand, so that what they do with a concept is known.

A text is four words and "is"; the answer is "yes" or "no". Each word has a sign. The concept is
that the first and the fourth agree in sign, which no single word gives away. The first block's MLP
is where an audit looks:

- used: it computes the concept there, and the answer comes from that.
- unused: it computes it there and discards it. The second block computes it again.
- memorised: the concept is the fourth word's own sign. Only the word's identity passes through
  there, and the second block looks the sign up.
- dormant: as unused, with one more unit, whose value never varies but which would set the answer.
"""

import random
from functools import cache

import tiny
import tokenizers
import torch
import transformers

from unmix import Direction, Labelled, Model

SITE, WIDTH, HIDDEN = "mlp_hidden.0", 64, 96
FIRST, FOURTH = ([f"{kind}{i}" for i in range(40)] for kind in "ab")
FILLERS = [f"f{i}" for i in range(20)]
VOCABULARY = ["<s>", "?", "is", "yes", "no", *FIRST, *FOURTH, *FILLERS]
# In the stream: two signs, the same once gathered at the last token, and the answer. The rest is
# each word's identity, and again once gathered.
OWN, GATHERED, ANSWER, IDENTITY, MIXED = [0, 1], [2, 3], 4, slice(8, 36), slice(36, 64)


def sign(word):
    return 1 if int(word[1:]) % 2 else -1


@cache
def tokenizer():
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(VOCABULARY)}, "?")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


@torch.no_grad()
def network(kind, seed):
    sizes = {"n_embd": WIDTH, "n_inner": HIDDEN, "n_layer": 2, "n_head": 1, "n_positions": 64}
    ends = {"bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": False}
    config = transformers.GPT2Config(
        vocab_size=len(VOCABULARY), activation_function="relu", **sizes, **ends
    )
    module, chance = (
        transformers.GPT2LMHeadModel(config).eval(),
        torch.Generator().manual_seed(seed),
    )
    body, (first, second) = module.transformer, module.transformer.h
    body.ln_f = first.ln_1 = first.ln_2 = second.ln_1 = second.ln_2 = torch.nn.Identity()
    for weight in module.parameters():
        weight.zero_()

    def noise(*shape):
        return torch.randn(shape, generator=chance)

    for own, words in zip(OWN, (FIRST, FOURTH), strict=True):
        body.wte.weight[[VOCABULARY.index(w) for w in words], own] = torch.tensor(
            [1.0 * sign(w) for w in words]
        )
    body.wte.weight[5:, IDENTITY] = noise(len(VOCABULARY) - 5, 28) / 8
    body.wte.weight[5 + len(FIRST) : -len(FILLERS), IDENTITY] *= 8

    # With no queries or keys, attention takes the mean of the six tokens.
    first.attn.c_attn.weight[:, 2 * WIDTH :] = 6 * torch.eye(WIDTH)
    first.attn.c_proj.weight[OWN, GATHERED] = 1
    first.attn.c_proj.weight[IDENTITY, MIXED] = torch.eye(28)
    first.mlp.c_fc.weight[MIXED, 5:] = noise(28, HIDDEN - 5) / 5
    first.mlp.c_proj.weight[5:, MIXED] = noise(HIDDEN - 5, 28) / 20

    def agreement(mlp, used):
        mlp.c_fc.weight[GATHERED, :4] = torch.tensor([[1.0, -1, 1, -1], [1, -1, -1, 1]])
        mlp.c_fc.bias[:4] = -1
        mlp.c_proj.weight[:4, ANSWER] = torch.tensor([1.0, 1, -1, -1]) * used

    if kind == "memorised":
        second.mlp.c_fc.weight[GATHERED[1], :2] = torch.tensor([1.0, -1])
        second.mlp.c_proj.weight[:2, ANSWER] = torch.tensor([1.0, -1])
    else:
        agreement(first.mlp, kind == "used")
        agreement(second.mlp, kind != "used")
    if kind == "dormant":
        first.mlp.c_fc.bias[4], first.mlp.c_proj.weight[4, ANSWER] = 5, 4
        first.mlp.c_proj.bias[ANSWER] = -20
    module.lm_head.weight[[3, 4], ANSWER] = torch.tensor([1.0, -1])
    module.lm_head.weight[:, MIXED] = noise(len(VOCABULARY), 28) / 20
    return Model(module.to(tiny.DEVICE), tokenizer())


def texts(kind, count, seed):
    chance = random.Random(seed)
    rows = [
        [chance.choice(words) for words in (FIRST, FILLERS, FILLERS, FOURTH)] for _ in range(count)
    ]
    labels = [sign(row[3]) == (1 if kind == "memorised" else sign(row[0])) for row in rows]
    return Labelled([" ".join(row) for row in rows], labels)


def pairs(kind, count, seed):
    data = texts(kind, 3 * count, seed)
    sides = (
        [f"{t} is" for t, y in zip(data.texts, data.labels, strict=True) if y == side]
        for side in ("True", "False")
    )
    return [
        (a, b, "yes", "no") if i % 2 else (b, a, "no", "yes")
        for i, (a, b) in enumerate(zip(*sides, strict=False))
    ][:count]


def bridge():
    """Half in the units that hold the concept, and half in the dormant one."""
    vector = torch.zeros(HIDDEN)
    vector[:5] = torch.tensor([0.5, 0.5, -0.5, -0.5, 1])
    return Direction.along(vector, SITE)
