"""What each latent fires on, gathered in one pass over a corpus."""
