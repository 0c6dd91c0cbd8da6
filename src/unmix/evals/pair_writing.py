"""Asking a language model for contrastive pairs, and refusing those that would not do."""

import re
from difflib import SequenceMatcher

from unmix.chat.service import Reply
from unmix.evals.pairs import MAX_LENGTH, Pair
from unmix.judges import prompts

# One for each of a concept's pairs, since the same prompt would get the same reply.
SETTINGS = (
    "everyday life",
    "a news report",
    "a story",
    "a conversation",
    "a textbook",
    "a letter",
    "a workplace",
    "a journey",
    "a review",
    "a historical account",
)
ALIKE = 0.5  # the least share of words that a pair's sentences have in common, in order


def prompt(concept: str, setting: str) -> str:
    return (
        f"Write two sentences about {setting}, to test for this concept: "
        f"{prompts.quoted(concept)}\n\n"
        "The first sentence clearly has the concept. The second lacks it, and is otherwise the "
        "same in its ideas, words and form: change as few words as you can.\n\n"
        "Reply with just two lines. Start the first with WITH: and the second with WITHOUT:"
    )


def pair(concept: str, reply: Reply) -> Pair | str:
    """The pair, or why it is rejected."""
    positive, negative = (
        prompts.last_line(rf"^[\W\d]*{tag}", reply) for tag in ("with", "without")
    )
    if not (positive and negative):
        return prompts.failure(reply)
    if max(len(positive), len(negative)) > MAX_LENGTH:
        return "too long"
    first, second = (re.findall(r"[A-Za-z0-9]+|\S", text) for text in (positive, negative))
    if first == second:
        return "the same twice"
    if SequenceMatcher(None, first, second, autojunk=False).ratio() < ALIKE:
        return "too different"
    return Pair(concept, positive, negative)
