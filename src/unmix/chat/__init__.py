"""Asking a language model: the one interface that judging, labelling and pair writing share."""
