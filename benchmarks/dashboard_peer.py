"""SAEDashboard's side of dashboards.py. Prints the seconds for its pages of all the latents.

It makes the pages of two batches of latents. The second reads cached activations, as every later
one would, and stands for them.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from sae_dashboard.data_writing_fns import save_feature_centric_vis
from sae_dashboard.sae_vis_data import SaeVisConfig
from sae_dashboard.sae_vis_runner import SaeVisRunner
from sae_lens import SAE, HookedSAETransformer

BATCH = 256
folder = Path(sys.argv[1])
tokens = torch.from_numpy(np.load(folder / "tokens.npy"))
times = [time.perf_counter()]
sae = SAE.load_from_disk(folder / "sae")
about = sae.cfg.metadata
model = HookedSAETransformer.from_pretrained_no_processing(about.model_name, device="cpu")
for first in (0, BATCH):
    config = SaeVisConfig(
        about.hook_name,
        list(range(first, first + BATCH)),
        minibatch_size_features=BATCH,
        minibatch_size_tokens=32,
        cache_dir=folder / "cache",
    )
    data = SaeVisRunner(config).run(encoder=sae, model=model, tokens=tokens)
    save_feature_centric_vis(data, str(folder / f"{first}.html"))
    times.append(time.perf_counter())
first, second = np.diff(times)
print(f"\n{first + second * (sae.cfg.d_sae / BATCH - 1)}")
