"""sparsify: a folder named for a module, with cfg.json and sae.safetensors."""

import re
from pathlib import Path

from safetensors.torch import load_file

from unmix.core.formats.foreign import Foreign, only, read_json, refuse


def read(file: Path) -> Foreign:
    cfg, folder = read_json(file.with_name("cfg.json")), file.parent
    if cfg.get("activation", "topk") != "topk":
        raise refuse(f"sparsify's activation {cfg['activation']}")
    for option in ("skip_connection", "signed"):
        if cfg.get(option):
            raise refuse(f"a sparsify dictionary with {option}")
    t = only(load_file(file), "encoder.weight", "encoder.bias", "W_dec", "b_dec")
    folder = folder.parent if re.fullmatch(r"seed\d+", folder.name) else folder
    run, transcodes = folder.with_name("config.json"), bool(cfg.get("transcode"))
    module = folder.name if re.fullmatch(r"[\w.]+\.\d+(\.[\w.]+)?|embed\w*", folder.name) else None
    return Foreign(
        "sparsify transcoder" if transcodes else "sparsify topk",
        *(t["encoder.weight"], t["encoder.bias"], t["W_dec"], t["b_dec"], cfg["k"]),
        model=read_json(run).get("model") if run.exists() else None,
        site=module and module + ":input" * transcodes,
        output_site=(module or "") if transcodes else None,
    ).centred(not transcodes)
