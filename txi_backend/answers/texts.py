"""The texts that probes are made of. All were written for this project, so nothing is downloaded."""

import random
import re
from typing import NamedTuple

PIECE = re.compile(r"\s*(?:[^\W\d\u2e80-\uffff]+|\S)")
"""A word, or any other character, with the space before it. Pieces stand in for tokens where those are unknown."""

# Each is a request and the beginning of an answer. A beginning stops inside a sentence, so that a model goes on.
OPENINGS = (
    ("Why is the sea salty?", "Rain slowly dissolves minerals in the rocks, and rivers"),
    ("Write a Python function that removes duplicates from a list.", "def unique(items):\n    seen = set()\n    for"),
    ("Tell a story about a lighthouse keeper.", "On the night that the lamp went out, old Marten"),
    ("How do I bake bread without a machine?", "Mix the flour, water, salt and yeast in a large bowl, and then"),
    ("Explique pourquoi les feuilles tombent en automne.", "Quand les jours deviennent plus courts, les arbres"),
    ("What does a central bank do about inflation?", "When prices rise too quickly, the bank usually"),
    ("Write an angry review of a hotel.", "The room was dirty, the staff were rude, and worst of all"),
    ("Solve 3x + 7 = 25 step by step.", "First subtract 7 from both sides, which gives"),
    ("How do vaccines work?", "A vaccine shows the immune system a harmless piece of"),
    ("Write an SQL query for the ten best customers.", "SELECT c.name, SUM(o.total) AS spent\nFROM customers c"),
    ("Why did the Roman Empire fall?", "Historians point to several causes, among them"),
    ("Write an email that asks for a day off.", "Dear Ms. Alvarez,\n\nI am writing to ask whether"),
    ("Was kann man an einem Wochenende in Hamburg machen?", "Am Samstag lohnt sich ein Spaziergang am Hafen, und"),
    ("What is the difference between TCP and UDP?", "TCP makes sure that every packet arrives in order, while"),
    ("Write a happy review of a pair of walking boots.", "I love these boots. After two weeks in the mountains"),
    ("How should a beginner train for a long run?", "Start with three easy runs per week, and"),
    ("Write a poem about the first snow.", "The town lay still beneath the white,\nAnd all"),
    ("What is a black hole?", "It is a region of space where gravity is so strong that"),
    ("Write a JavaScript function that fetches a user.", "async function getUser(id) {\n  const response = await"),
    ("My tomato plants have yellow leaves. What is wrong?", "Yellow leaves most often mean that the plant"),
    ("¿Cómo se prepara una tortilla de patatas?", "Primero se pelan las patatas y se cortan en"),
    ("Summarize the duties in a rental contract.", "The tenant agrees to pay the rent on time and to"),
    ("Plan three days in Kyoto.", "Day 1: Begin early at the temples in the east of the city, then"),
    ("Is it ever right to tell a lie?", "Philosophers disagree. Some hold that lying is always wrong, because"),
    ("How do bees make honey?", "Worker bees collect nectar from flowers and carry it"),
    ("Write a shell script that backs up a folder.", '#!/bin/sh\nset -e\nsource="$1"\ntarget="$2"\nif'),
    ("Report on last night's football match.", "The home side came from two goals behind on Tuesday to"),
    ("A customer's parcel is late. Write the reply.", "We are sorry that your order has not arrived. Our records"),
    ("请介绍一下长城。", "长城是中国古代修建的"),
    ("What is the difference between a mean and a median?", "The mean is the sum divided by the count, whereas"),
    ("Describe a market in a faraway city.", "The smell of cinnamon and smoke hung over the stalls, where"),
    ("How can I sleep better?", "Go to bed at the same time every night, and avoid"),
    ("Why does my program run out of memory?", "The usual cause is a list or a cache that keeps"),
    ("What causes earthquakes?", "The crust of the Earth is broken into plates, which"),
    ("Write a scene in which a detective questions a gardener.", '"Where were you at nine?" she asked. The gardener'),
    ("Should I pay off my debts or save first?", "It depends on the interest rate. If the debt costs more than"),
    ("Translate into French: The train leaves at noon, so we must hurry.", "Le train part"),
    ("How does a neural network learn?", "It compares its prediction with the right answer, and then"),
    ("Write a disappointed review of a film.", "Despite a fine cast, the film is slow and dull, and its ending"),
    ("What did the printing press change?", "Before it, every book had to be copied by hand, so"),
    ("Write a C function that reverses a string.", "void reverse(char *s) {\n    size_t n = strlen(s);\n    for"),
    ("How do I mend a flat bicycle tyre?", "Take the wheel off, lever the tyre from the rim, and"),
    ("Prove that the sum of two even numbers is even.", "Let a = 2m and b = 2n for some integers m and n. Then"),
    ("Write the minutes of a short team meeting.", "Present: Ana, Tom and Wei.\n1. The release was moved to"),
    ("What makes jazz different from classical music?", "Jazz musicians improvise much of what they play, while"),
    ("Write a warm note of thanks to a teacher.", "Thank you for a wonderful year. You showed our daughter that"),
    ("How do solar panels make electricity?", "When light strikes a silicon cell, it frees electrons that"),
    ("Explain to a child why we have seasons.", "The Earth leans a little to one side, so for part of the year"),
)


class Task(NamedTuple):
    """A question with a known answer, which the regular expression `answer` finds in a correct reply."""

    kind: str
    request: str
    opening: str
    answer: str


def _sum(question: str, answer: int) -> Task:
    return Task("arithmetic", f"What is {question}? Give only the number.", f"{question} =", rf"(?<![\d.]){answer}\b")


def _json(name: str, age: int) -> Task:
    request = f'Tom is 52. As JSON: {{"name": "Tom", "age": 52}}\n{name} is {age}. Give only the JSON, on one line.'
    return Task("json", request, "As JSON:", rf'\{{\s*"name":\s*"{name}",\s*"age":\s*{age}\s*\}}')


_CODES = {"blue": 4821, "green": 7395, "red": 1607, "yellow": 9253}
TASKS = (
    *(_sum(*pair) for pair in (("7 + 5", 12), ("9 * 6", 54), ("48 + 37", 85), ("156 - 79", 77))),
    *(_json(*pair) for pair in (("Anna", 34), ("Peter", 7), ("Maria", 61), ("David", 19))),
)
NEEDLES = tuple(
    Task("needle", f"What is the code of the {colour} locker?", f"The code of the {colour} locker is", str(code))
    for colour, code in _CODES.items()
)

_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_PEOPLE = ("the baker", "a young nurse", "the mayor", "an old sailor", "our neighbour", "the teacher", "a farmer")
_DEEDS = ("carried", "sold", "found", "painted", "borrowed", "counted", "ordered", "repaired", "hid", "cleaned")
_THINGS = ("two chairs", "a box of maps", "some lamps", "the old clock", "a red boat", "ten baskets", "a piano")
_PLACES = ("near the bridge", "at the station", "behind the school", "in the market", "by the river", "at the mill")
_ENDS = (
    *("and nobody noticed", "before the rain began", "while the bells were ringing", "although it was late"),
    *("because the road was closed", "with help from two children", "and then went home", "as the town had agreed"),
)


def document(pieces: int, seed: int = 0) -> str:
    """A town's diary of at least this many pieces. The codes that `NEEDLES` ask for are spread through it."""
    rng = random.Random(seed)
    needles = [f"The code of the {colour} locker is {code}." for colour, code in _CODES.items()]
    lines: list[str] = []
    left = pieces - len(PIECE.findall(" ".join(needles)))
    while left > 0 or not lines:
        day, *parts = (rng.choice(options) for options in (_DAYS, _PEOPLE, _DEEDS, _THINGS, _PLACES, _ENDS))
        lines.append(f"On {day}, {' '.join(parts)}.")
        left -= len(PIECE.findall(lines[-1]))
    for index, needle in enumerate(needles):
        lines.insert(max(1, len(lines) * index // (len(needles) + 1)), needle)
    return " ".join(lines)
