"""How well the text alone predicts the labels, with no language model."""

import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.svm import LinearSVC

from unmix.inputs.labelled import LETTER
from unmix.probes.split import TRAIN, VALIDATION, Split


class NGrams:
    """A linear SVM on TF-IDF, with C chosen on the validation data.

    Texts give their words, punctuation and pairs of those; a word gives its runs of characters.
    """

    def __init__(self, split: Split, seed: int) -> None:
        items = [[split.data.items[i] for i in side] for side in split.items[:2]]
        pairs = Counter(zip(items[TRAIN], split.y[TRAIN].tolist(), strict=True))
        texts, y = zip(*pairs, strict=True)
        word = rf"{LETTER}+|\S"
        self.vectoriser = (
            TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 5), lowercase=False)
            if split.data.words
            else TfidfVectorizer(token_pattern=word, ngram_range=(1, 2), sublinear_tf=True)
        )
        # The weights of an SVM are dense: one for each feature and class.
        x = self.vectoriser.set_params(max_features=2**25 // len(split.classes)).fit_transform(
            texts
        )
        validation = self.vectoriser.transform(items[VALIDATION])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fitted = (
                LinearSVC(C=c, tol=0.01, random_state=seed).fit(x, y, list(pairs.values()))
                for c in (0.1, 1, 10)
            )
            self.svm = max(fitted, key=lambda svm: svm.score(validation, split.y[VALIDATION]))

    def __call__(self, items: Sequence[str]) -> np.ndarray:
        return self.svm.predict(self.vectoriser.transform(items))
