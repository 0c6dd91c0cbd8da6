"""Other results, each as an answer to one of an audit's questions. The thresholds are here."""

from unmix.causal.matching import Match
from unmix.causal.removal import NULLS, Removal
from unmix.causal.subspace import LEAST, Subspace
from unmix.reports.audit import ILLUSION, NOT_TESTED, Evidence
from unmix.reports.patching import EFFECT, carried, outcomes
from unmix.reports.probing import BASELINES, Probing, Transfer
from unmix.reports.steering import CONDITIONS, Steering

LEAST_NATS = 0.005  # the smallest rise in loss that counts as hurting
LEAST_MOVE = 0.02  # the smallest gain that counts, in steering or in accuracy


def _answer(yes: bool) -> str:
    return "yes" if yes else "no"


def _reads(found: Probing | Transfer) -> bool:
    """A rare concept can be ranked well by a probe that is no more accurate than saying no."""
    return found.baselines["majority"].lead.low > 0 or bool(found.auroc and found.auroc.low > 0.7)


def of_probe(found: Probing) -> dict[str, Evidence]:
    leads, page = {name: b.lead for name, b in found.baselines.items()}, "probe/report.html"
    accuracies = {name: {BASELINES[name]: b.accuracy} for name, b in found.baselines.items()}
    own = {"Probe": found.accuracy}
    readable = Evidence(
        _answer(_reads(found)),
        f"A linear probe, with {found.pooling} pooling, leads the majority class by "
        f"{leads['majority']:+.2f} on held-out texts, with an AUROC of {found.auroc:.2f}.",
        own | accuracies["majority"],
        "Accuracy",
        more=page,
    )

    words = leads["ngrams"], leads["embeddings"]
    beyond = "unclear" if min(lead.value for lead in words) > LEAST_MOVE else "no"
    beyond = "yes" if min(lead.low for lead in words) > 0 else beyond
    text = (
        f"It leads n-grams by {leads['ngrams']:+.2f} and the input embeddings by "
        f"{leads['embeddings']:+.2f}. "
    )
    figures = own | accuracies["ngrams"] | accuracies["embeddings"]
    if found.control and found.selectivity:
        text += (
            f"Its selectivity over random labels for each last word is {found.selectivity:+.2f}."
        )
        figures["Control task"] = found.control
        # A probe that can memorise is in doubt only where there are words worth memorising.
        worded = found.baselines["ngrams"].accuracy.low > found.baselines["majority"].accuracy.value
        beyond = "unclear" if beyond == "yes" and worded and found.selectivity.low <= 0 else beyond
    else:
        text += f"A control task is not applicable: {found.control_task.not_applicable}."

    transfers = Evidence(
        NOT_TESTED, "Give labelled files from other sources or templates as --test."
    )
    if files := found.transfer:
        passed = sum(map(_reads, files))
        named = {f"{i}. {t.name}": t for i, t in enumerate(files, 1)}
        transfers = Evidence(
            "yes" if passed == len(files) else "unclear" if passed else "no",
            "The same probe clearly beats the majority class, or has an AUROC above 0.7, on "
            f"{passed} of {len(files)} other file(s).",
            {name: t.accuracy for name, t in named.items()}
            | {
                f"{i}. majority class": t.baselines["majority"].accuracy
                for i, t in enumerate(files, 1)
            },
            "Accuracy",
            len(files),
            page,
        )
    return {
        "readable": readable,
        "beyond_words": Evidence(beyond, text, figures, "Accuracy", more=page),
        "transfers": transfers,
    }


def of_steering(found: Steering) -> Evidence:
    gain = found.conditions["unedited"].lead
    names = ["steered", "unedited", "null", "prompted"]
    answer = _answer(found.beats_null and bool(gain and gain.low > LEAST_MOVE))
    return Evidence(
        "unclear" if gain and gain.low <= LEAST_MOVE < gain.value else answer,
        f"{found.conclusion} The effect: {found.measure[0].lower()}{found.measure[1:]}.",
        {CONDITIONS[name]: found.conditions[name].effect for name in names},
        "Effect",
        more="steering/report.html",
    )


def of_removal(found: Removal, answered: bool, given: bool) -> Evidence:
    contest, how = found.contest, "Setting it to its mean" if given else "LEACE"
    if answered:
        unit, least = "Share of the answers' dependence on the label that is lost", LEAST
        text = (
            f"{how} at the last token takes away {contest.effect:.0%} of the answers' dependence "
            "on the label."
        )
    else:
        unit, least = "Rise in next-token loss, in nats", LEAST_NATS
        text = (
            f"{how} at every token raises the loss on held-out texts by {contest.effect:.3f} nats."
        )
    answer = contest.answer(least)
    text += (
        " One random erasure in twenty would reach "
        f"{contest.ceiling:{'.0%' if answered else '.3f'}}."
    )
    if abs(found.variance - 1) > 0.1:
        text += (
            f" They could not be matched in variance, and remove {found.variance:.2g} times as "
            "much."
        )
        if (answer == "yes") == (found.variance < 1):
            answer = "unclear"
    figures = {how: contest.effect, f"{NULLS} random erasures, equal variance": contest.null}
    return Evidence(answer, text, figures, unit)


def of_patch(found: Subspace) -> Evidence:
    answer = {"illusion": ILLUSION, "unclear": "unclear"}.get(
        found.verdict, found.contest.answer(LEAST)
    )
    return Evidence(
        answer,
        carried(found),
        {k: one.effect for k, one in outcomes(found).items()},
        EFFECT,
        untested=[]
        if found.illusion
        else [
            "Is the patch an illusion?",
            "The test needs a site inside an MLP, such as mlp_hidden.8.",
        ],
    )


def of_matches(
    own: list[Match],
    random: list[Match],
    words: dict[int, list[str]],
    links: list[str | None],
    labelled: bool,
) -> Evidence:
    figures = {
        " ".join(
            [str(m.latent), *["(against)"] * m.against, *map(repr, words[m.latent])]
        ): m.correlation
        for m in own
    }
    best, control = own[0].correlation, random[0].correlation
    return Evidence(
        "yes"
        if best.low > max(0, control.high)
        else "no"
        if best.value <= max(0, control.value) or best.low <= 0
        else "unclear",
        f"On held-out texts, latent {own[0].latent} correlates {best:.2f} with "
        f"{'the label' if labelled else 'the direction'}. The best latent of a "
        f"random dictionary reaches {control:.2f}.",
        figures | {"Best random latent": control},
        "Correlation",
        len(own),
        links=[*links, None],
    )
