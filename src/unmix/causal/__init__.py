"""Whether a model uses what it holds: patching, erasure and attribution."""
