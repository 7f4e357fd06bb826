"""The prompts and texts. Open-ended text comes first, as a fault shows where a model is least sure."""

import random

QUESTIONS = (
    "Write the opening of a story about a lighthouse keeper.",
    "Suggest names for a bakery, with a reason for each.",
    "用几句话描述秋天的早晨。",
)
OPENINGS = (
    "The old man looked at the letter again and",
    "Tell me the capital of a country. The capital of",
    "def merge(left, right):\n    result = []\n    while",
    "Three things to know before you travel to Peru or Japan:",
    "Le soir, après la pluie, nous",
    "In 1887 the city council of",
)
# No probe starts like this, so a prefix cache does not shorten the time to the first token.
TIMED_OPENING = "Here is the long story of how our town began. It"
PASSAGES = (
    "The river rises in the hills north of the town and reaches the sea forty miles later. For most of the "
    "year it is shallow enough to wade, but when the snow melts it can carry away a bridge in one night.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n"
    "    if len(ordered) % 2:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n",
    "A train leaves at 9:40 and covers 210 km at 84 km/h. The journey takes 210 / 84 = 2.5 hours, so it "
    "arrives at 12:10. At 70 km/h it would take 3 hours, which is 30 minutes longer.",
    "秋天的早晨很安静。阳光穿过薄雾照在小路上。"
    "Am Abend gingen wir zum Hafen. Il pleuvait depuis trois jours.",
)
CHATS = (
    ("What is the capital of France?", "The capital of France is Paris."),
    (
        "Why does bread go stale?",
        "Mostly because its starch slowly crystallises again after baking, which drives water out of it. "
        "That happens fastest just above freezing, so bread keeps better on a shelf than in a refrigerator.",
    ),
)


def journal(entries: int) -> str:
    """A long text whose next words always depend on the last few. It is the same on every call."""
    choices = (
        ("Mara", "the captain", "Old Tom", "a stranger", "the baker's son", "Ines", "our neighbour"),
        ("sold", "found", "lost", "counted", "painted", "borrowed", "repaired", "ordered"),
        ("lamps", "maps", "barrels", "clocks", "letters", "boats", "chairs", "coins", "books"),
        ("Lisbon", "Oslo", "Cairo", "Lima", "Tokyo", "Dublin", "Havana", "Nairobi"),
        ("before dawn", "in the rain", "without a word", "for a friend", "by mistake", "at last"),
    )
    draw, lines = random.Random(0).random, []  # `random` is the one method whose values Python keeps stable.
    for day in range(1, entries + 1):
        who, did, what, where, how = (words[int(draw() * len(words))] for words in choices)
        lines.append(f"On day {day}, {who} {did} {2 + int(draw() * 90)} {what} in {where} {how}.")
    return " ".join(lines)
