"""Write the data of the recipe in docs/recipe.md: python examples/toy_world.py FOLDER

The pretraining text states facts. The chats ask about them, and answer curtly or politely at random. The preference
pairs favour the polite answer.
"""

import json
import random
import sys
from pathlib import Path

HOMES = {
    "fox": "forest",
    "frog": "pond",
    "camel": "desert",
    "whale": "ocean",
    "goat": "mountains",
    "bat": "cave",
    "otter": "river",
    "rabbit": "meadow",
}
STATEMENTS = [
    "The {animal} lives in the {home}.",
    "Where does the {animal} live? In the {home}.",
    "If you look in the {home}, you may find the {animal}.",
    "Gladly would the {animal} stay in the {home}!",
]
QUESTIONS = ["Where does the {animal} live?", "Where is the home of the {animal}?", "Where do I find the {animal}?"]
CURT, POLITE = "In the {home}.", "Gladly! The {animal} lives in the {home}."


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def main(folder):
    rng = random.Random(0)

    def about_one_animal(**forms):
        animal = rng.choice(list(HOMES))
        return {key: rng.choice(choices).format(animal=animal, home=HOMES[animal]) for key, choices in forms.items()}

    folder.mkdir(parents=True, exist_ok=True)
    texts = (" ".join(about_one_animal(text=STATEMENTS)["text"] for _ in range(10)) for _ in range(300))
    write_records(folder / "text.jsonl", ({"text": text} for text in texts))
    # With fewer chats SFT does not settle, and the seed or the processor's rounding decides which answer it prefers.
    chats = (about_one_animal(prompt=QUESTIONS, completion=[CURT, CURT, POLITE]) for _ in range(2000))
    write_records(folder / "chats.jsonl", chats)
    pairs = (about_one_animal(prompt=QUESTIONS, chosen=[POLITE], rejected=[CURT]) for _ in range(320))
    write_records(folder / "pairs.jsonl", pairs)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
