"""What a latent means: a label from its examples, or the model's own account of its direction."""
