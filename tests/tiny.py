"""Tiny random models, made-up text and a simple judge: quick, and with no download."""

import random
from functools import cache

import tokenizers
import torch
import transformers

from unmix import Dictionary, Judge, Labelled, Model, Verdict
from unmix.core.dictionary import Origin
from unmix.core.hardware import pick_device
from unmix.inputs.families import FAMILIES

DEVICE = pick_device()  # the tests run on a GPU where there is one
N = 32
_LLAMA = {
    "hidden_size": N,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "max_position_embeddings": 256,
}
CONFIGS = {
    "gpt2": {"n_embd": N, "n_inner": 48, "n_layer": 3, "n_head": 4, "n_positions": 256},
    "gpt_neo": {"hidden_size": N, "intermediate_size": 48, "num_layers": 3, "num_heads": 4}
    | {"attention_types": [[["global", "local", "global"], 1]], "max_position_embeddings": 256}
    | {"window_size": 4},
    "gpt_neox": {k: v for k, v in _LLAMA.items() if k not in ("head_dim", "num_key_value_heads")},
    **dict.fromkeys(
        ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"], _LLAMA
    ),
}
DECODERS = sorted(name for name, family in FAMILIES.items() if family.final_norm)
_random = random.Random(0)
WORDS = sorted({"".join(_random.choices("abdegiklmnoprstu", k=4)) for _ in range(150)})


def documents(count, seed=0, words=60):
    chance = random.Random(seed)
    return [" " + " ".join(chance.choices(WORDS, k=words)) + "." for _ in range(count)]


@cache
def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=800,
        special_tokens=["<s>", "</e>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(documents(100), trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    template = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</e>", chat_template=template
    )


def model(family="gpt2", seed=0, **changes):
    settings = {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 1}
    settings |= {"pad_token_id": None, "initializer_range": 0.1}
    if family == "gemma3":
        vision = {
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        }
        config = transformers.Gemma3Config(text_config=_LLAMA | settings, vision_config=vision)
    else:
        config = transformers.AutoConfig.for_model(
            family, **CONFIGS.get(family, {}) | settings | changes
        )
    torch.manual_seed(seed)
    return Model(
        transformers.AutoModelForCausalLM.from_config(config).eval().to(DEVICE), tokenizer()
    )


def encoder(family="bert", **changes):
    sizes = {"hidden_size": N, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 48}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer()), initializer_range=0.1, **sizes | changes
    )
    torch.manual_seed(0)
    return Model(transformers.AutoModel.from_config(config).eval().to(DEVICE), tokenizer())


def labelled(count, seed=0, words=6):
    """A text is "yes" if it ends in one of the first ten words, and "no" in one of the next ten."""
    texts, chance = documents(count, seed, words), random.Random(seed)
    ends = [chance.randrange(10) + 10 * (i % 2) for i in range(count)]
    texts = [f"{text[1:-1]} {WORDS[end]}" for text, end in zip(texts, ends, strict=True)]
    return Labelled(texts, ["yes" if end < 10 else "no" for end in ends], name=f"words-{seed}")


def dictionary(width=64, n=N, k=4, seed=0, **origin):
    chance = torch.Generator().manual_seed(seed)
    parts = [torch.randn(shape, generator=chance) for shape in [(width, n), width, (width, n), n]]
    return Dictionary(*parts, k=k, origin=Origin(**origin)).to(DEVICE)


class WordJudge(Judge):
    """Picks the option whose text holds more of the tokens that the feature fired on."""

    name = "words"
    description = "Counts shared tokens."
    symmetric = True

    def __call__(self, questions):
        def match(feature, text):
            pairs = (pair for e in feature for pair in zip(e.tokens, e.activations, strict=True))
            return sum(value**3 for token, value in pairs if token in text)

        scores = ([match(*option) for option in question.options] for question in questions)
        return [Verdict(1 if first >= second else 2) for first, second in scores]
