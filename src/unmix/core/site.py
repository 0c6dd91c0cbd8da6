"""A place in a model."""

import re
from dataclasses import dataclass

# Our name for each kind of site, and the TransformerLens hook that means the same.
KINDS = {
    "resid_pre": "hook_resid_pre",
    "resid_post": "hook_resid_post",
    "attn_out": "hook_attn_out",
    "mlp_in": "mlp.hook_in",
    "mlp_out": "hook_mlp_out",
    "mlp_hidden": "mlp.hook_post",
    "heads": "attn.hook_z",
}


@dataclass(frozen=True)
class Site:
    """One of `KINDS` in a block, counted from 0; or, with no layer, a module path.

    A path means the module's output, or its input if it ends in ":input". `Model.site` turns a
    path into the named site that it equals, where there is one.
    """

    name: str
    layer: int | None = None

    @classmethod
    def parse(cls, site: "str | Site") -> "Site":
        if isinstance(site, Site):
            return site
        for kind, hook in KINDS.items():
            if match := re.fullmatch(rf"{kind}\.(\d+)|blocks\.(\d+)\.{re.escape(hook)}", site):
                return cls(kind, int(match[1] or match[2]))
        return cls(site)

    @property
    def in_stream(self) -> bool:
        """Whether its vectors are the residual stream's, or are added to it."""
        return self.name in ("resid_pre", "resid_post", "attn_out", "mlp_out")

    @property
    def needs_block(self) -> int:
        """The first block that must run again when this site changes; −1 if that is unknown."""
        return -1 if self.layer is None else self.layer + (self.name == "resid_post")

    def __str__(self) -> str:
        return self.name if self.layer is None else f"{self.name}.{self.layer}"
