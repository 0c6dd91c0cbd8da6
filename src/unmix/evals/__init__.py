"""How faithful a dictionary is, and how interpretable its latents are."""
