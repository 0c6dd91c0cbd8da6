"""Built-in word lists, and frames to read any word in. All are model-written."""

# Each list's words in order, and questions whose answer is the next one.
LISTS = {
    "weekdays": (
        "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
        ["The day after {} is", "If today is {}, then tomorrow is", "After {} comes"],
    ),
    "months": (
        "January February March April May June July August September October November December",
        ["The month after {} is", "If this month is {}, then next month is", "After {} comes"],
    ),
}
_OPENINGS = """\
We talked about|She wrote down|I was thinking of|The answer is|It says|He chose|They asked about
The note mentioned|Her favourite is|I had forgotten about|The form listed|We settled on
Nobody expected|The label read|It was always|The next one is|She pointed to|I remember
The plan depends on|He kept saying|The list ended with|They were waiting for|It all started with
The report refers to|We agreed on|I do not like|The heading was|You said|The best is|He asked for
She told me about|It could be|The card showed|They changed it to|I prefer|It might have been
The letter spoke of|We heard about|The first was|It is not"""
FRAMES = [f"{opening} {{}}" for line in _OPENINGS.splitlines() for opening in line.split("|")]
