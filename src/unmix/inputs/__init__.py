"""From a model and some text to a stream of activations."""
