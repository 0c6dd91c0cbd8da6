"""From text to a saved TopK dictionary of equal FVU, through each tool's own pipeline.

Usage: python benchmarks/from_text.py TRAIN.jsonl.gz HELDOUT.jsonl.gz FOLDER
Timed: loading the model, tokenising, capture, training and saving. The peers' model is cut off at
the site, as unmix stops there. unmix's own held-out metrics, which the peers lack, are timed apart.
Exits with status 1 if the target is missed.
"""

import gzip
import json
import sys
import time
from pathlib import Path
from unittest.mock import patch

import datasets
import peers
import sae_lens
import sparsify
import torch
import transformers
from activations import MODEL, fvu
from sparsify.data import chunk_and_tokenize

import unmix
from unmix.inputs.corpus import first_rows
from unmix.inputs.sources import Source
from unmix.inputs.stream import Frame
from unmix.studies.job import Job

WIDTH, K, TOKENS, CONTEXT, BATCH, LEAD = 4096, 32, 600_000, 128, 512, 3
STEPS = TOKENS // BATCH
train, heldout, out = sys.argv[1], sys.argv[2], Path(sys.argv[3])


def documents():
    """A little more than the peers need, so that they tokenise no more than they use."""
    with gzip.open(train, "rt") as file:
        texts = [json.loads(line)["text"] for line in file]
    share = 6 * TOKENS / sum(map(len, texts))
    return datasets.Dataset.from_dict({"text": texts}).shuffle(0).take(int(share * len(texts)))


def with_sparsify(rate, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = chunk_and_tokenize(documents(), tokenizer, max_seq_len=CONTEXT, num_proc=1)
    config = sparsify.TrainConfig(
        sparsify.SparseCoderConfig(num_latents=WIDTH, k=K),
        batch_size=BATCH // CONTEXT,
        optimizer="adam",
        lr=rate,
        save_every=10**9,
        lr_warmup_steps=STEPS // 50,
        hookpoints=["layers.2"],
        log_to_wandb=False,
        save_dir=str(folder),
        run_name="run",
        exclude_tokens=[tokenizer.eos_token_id],
    )
    model = transformers.AutoModel.from_pretrained(MODEL, num_hidden_layers=3, dtype=torch.float32)
    sparsify.Trainer(config, rows.shuffle(0).take(TOKENS // CONTEXT), model).fit()
    return folder / "run/layers.2"


def with_saelens(rate, folder):
    own = {"normalize_activations": "expected_average_only_in", "aux_loss_coefficient": 0}
    config = sae_lens.LanguageModelSAERunnerConfig(
        sae_lens.TopKTrainingSAEConfig(512, WIDTH, k=K, use_sparse_activations=True, **own),
        model_name=MODEL,
        model_class_name="AutoModelForCausalLM",
        verbose=False,
        hook_name="gpt_neox.layers.2",
        is_dataset_tokenized=False,
        streaming=False,
        training_tokens=TOKENS,
        train_batch_size_tokens=BATCH,
        context_size=CONTEXT,
        lr=rate,
        lr_warm_up_steps=STEPS // 50,
        lr_decay_steps=STEPS // 2,
        exclude_special_tokens=True,
        n_batches_for_norm_estimate=16,
        output_path=str(folder),
        checkpoint_path=str(folder / "checkpoints"),
        model_from_pretrained_kwargs={"num_hidden_layers": 3, "dtype": "float32"},
        logger=sae_lens.LoggingConfig(log_to_wandb=False),
    )
    sae_lens.LanguageModelSAETrainingRunner(config, override_dataset=documents()).run()
    return folder


def with_unmix(tokens, folder):
    measure = Job._measure

    def timed(*arguments):
        start = time.perf_counter()
        measure(*arguments)
        apart.append(time.perf_counter() - start)

    with patch.object(Job, "_measure", timed):
        unmix.train(MODEL, train, out=folder, site="resid_pre.3", width=WIDTH, l0=K, tokens=tokens)
    return folder


def race(tool, setting):
    apart.clear()
    start, name = time.perf_counter(), f"{tool.__name__.removeprefix('with_')} {setting:g}"
    folder = tool(setting, out / name.replace(" ", "-"))
    seconds, sae = time.perf_counter() - start - sum(apart), unmix.Dictionary.load(folder, "cpu")
    error = fvu(sae.decode(sae.encode(h)), h)
    more = f" (and {sum(apart):.0f} s of metrics)" * bool(apart)
    print(f"RESULT {name:20}{seconds:6.0f} s{more}  FVU {error:.4f}", flush=True)
    return error, seconds


model, apart = unmix.Model.load(MODEL, device="cpu"), []
rows = first_rows(Source(heldout), model.tokenizer, out / "heldout.bin", CONTEXT, 2**18)
ids = rows.take(list(range(0, rows.count, 8)))[0]
h = torch.cat([model.capture(part, "resid_pre.3")[part != 0] for part in ids.split(16)])
h = h[Frame.of(None, h, False).usual(h)]
print(f"RESULT {torch.get_num_threads()} threads; {peers.VERSIONS}")
theirs = [race(tool, rate) for tool in (with_sparsify, with_saelens) for rate in (3e-3, 8e-3)]
goal, taken = min(theirs)
for tokens in (150_000, 220_000, 300_000, 450_000, 600_000, 900_000):
    error, seconds = race(with_unmix, tokens)
    if error <= goal:
        print(f"RESULT Reached FVU {goal:.4f} {taken / seconds:.1f} times as fast (target {LEAD})")
        sys.exit(taken < LEAD * seconds)
sys.exit(1)
