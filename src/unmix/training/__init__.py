"""One sparse training engine, and the recipes that run on it."""
