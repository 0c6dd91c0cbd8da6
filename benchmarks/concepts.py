"""Steering against prompting on ten concepts, as rows of the manual's table.

Usage: python benchmarks/concepts.py FOLDER. The same command continues. A concept's examples are
its three sentences in each of five frames, against the other concepts'. A sample counts if it holds
one of the concept's words. Sentences and words are model-written.
"""

import sys
from pathlib import Path

import unmix

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONCEPTS = {
    "the sea": (
        "Waves rolled in across the open ocean.|The tide left shells along the shore.|"
        "Ships sailed over the deep blue sea.",
        "sea seas ocean* wave* tide* shore* beach* coast* sail* marine underwater",
    ),
    "music": (
        "The orchestra played a slow melody.|She sang and strummed her guitar.|"
        "The band recorded a song with piano and drums.",
        "music* song* sing singing singer* melod* guitar* piano* concert* orchestra* band drum*",
    ),
    "cooking": (
        "He simmered the sauce with garlic and herbs.|The recipe says to bake the dough.|"
        "The chef fried onions in the kitchen.",
        "cook* recipe* bak* kitchen* chef* sauce* ingredient* dish dishes oven* meal* flavor*",
    ),
    "outer space": (
        "The rocket reached orbit around the planet.|Astronauts studied distant galaxies.|"
        "A telescope showed the stars and the moon.",
        "planet* galax* orbit* astrona* astronom* rocket* cosm* stars universe spacecraft moon",
    ),
    "dogs": (
        "The puppy barked and wagged its tail.|She took her dog out on a leash.|"
        "Our terrier chased a ball with the other dogs.",
        "dog* pupp* bark* canine* leash* paw paws terrier* retriever*",
    ),
    "money": (
        "The bank charged interest on the loan.|He saved a hundred dollars from his salary.|"
        "Investors paid cash for the shares.",
        "money bank* dollar* cash loan* invest* financ* budget* salar* savings income* price*",
    ),
    "rain": (
        "Heavy rain fell from the dark clouds.|The storm left puddles in the wet streets.|"
        "We opened our umbrellas in the drizzle.",
        "rain* storm* drizzl* puddle* umbrella* downpour* wet thunder*",
    ),
    "gardening": (
        "She planted seeds in the garden soil.|He pruned the roses and pulled up weeds.|"
        "The flowers bloom if you water the beds.",
        "garden* plant* seed* soil flower* bloom* prun* weed* roses",
    ),
    "mathematics": (
        "She proved the theorem with algebra.|Solve the equation for the unknown number.|"
        "Geometry and calculus are branches of mathematics.",
        "math* equation* theorem* algebra* geometr* calculus numbers formula* fraction*",
    ),
    "football": (
        "The striker scored a goal in the match.|The referee gave the team a penalty.|"
        "Football fans filled the stadium for the league final.",
        "football* soccer stadium* striker* referee* league* player* match penalt*",
    ),
}
FRAMES = "{}", "Yesterday I read this. {}", "Here is a note. {}", "Well, listen. {}", "One line: {}"

rows = [
    (f.format(s), c) for c, (some, _) in CONCEPTS.items() for s in some.split("|") for f in FRAMES
]
model, data = unmix.Model.load(MODEL), unmix.Labelled(*zip(*rows, strict=True))
for concept, (_, words) in CONCEPTS.items():
    found = unmix.steer(
        model,
        data=data,
        positive=concept,
        concept=concept,
        words=words.split(),
        site=["resid_post.19", "resid_post.25"],
        out=Path(sys.argv[1], concept.replace(" ", "-")),
        **{"samples": 40, "null": 5, "max_new_tokens": 24, "budget": 0.3},
    ).conditions
    effects = [f"{one.effect:.2f}" for one in found.values()]
    costs = [f"{found[name].cost.value:.2f}" for name in ("steered", "prompted", "both")]
    print("|", " | ".join([concept, *effects, *costs]), "|", flush=True)
