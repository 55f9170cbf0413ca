"""Write a file of support tickets, each to be turned into JSON: `python examples/tickets.py tickets.jsonl`.

Every row has an answer, by which a response is graded. Only the first 120 have a worked response to train on.
docs/first-run.md goes from this file to a trained model.
"""

import argparse
import json
import random
from pathlib import Path

NAMES = ["Ada", "Ben", "Chloe", "Dev", "Elif", "Femi", "Greta", "Hugo", "Ines", "Jonas", "Kiran", "Lena", "Mateo"]
THINGS = ["kettle", "lamp", "backpack", "monitor", "jacket", "blender", "keyboard", "chair", "printer", "tent"]
COMPLAINTS = {
    "billing": [
        "I was charged twice for the {thing}.",
        "The invoice for my {thing} shows the wrong price.",
        "My refund for the {thing} never reached my card.",
        "You did not apply my discount to the {thing}.",
    ],
    "delivery": [
        "My {thing} still has not arrived.",
        "The courier left the {thing} at the wrong address.",
        "Tracking for the {thing} has not moved in {days} days.",
        "The parcel with my {thing} is {days} days late.",
    ],
    "defect": [
        "The {thing} broke after {days} days.",
        "My new {thing} has a crack in it.",
        "The {thing} does not work as it should.",
        "A part of the {thing} fell off.",
    ],
}
LAYOUTS = [
    "Hi, this is {name}. {complaint} It is order {order}.",
    "Order {order}: {complaint} Regards, {name}",
    "Dear {agent}, about order {order}. {complaint} Thanks, {name}",
    "{name} here. {agent} told me to write. {complaint} My order number is {order}.",
]
QUESTION = "Ticket: {ticket}\nReply in JSON with the keys customer, order and topic (billing, delivery or defect)."
WORKED_ROWS = 120


def make_row(rng: random.Random) -> dict[str, str]:
    name, agent = rng.sample(NAMES, 2)
    topic, order = rng.choice(list(COMPLAINTS)), rng.randrange(100, 1000)
    complaint = rng.choice(COMPLAINTS[topic]).format(thing=rng.choice(THINGS), days=rng.randrange(2, 15))
    ticket = rng.choice(LAYOUTS).format(name=name, agent=agent, order=order, complaint=complaint)
    answer = {"customer": name, "order": order, "topic": topic}
    return {"problem": QUESTION.format(ticket=ticket), "answer": json.dumps(answer)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=1000)
    options = parser.parse_args()
    rng = random.Random(0)
    with options.file.open("x", encoding="utf-8") as file:
        for index in range(options.rows):
            row = make_row(rng)
            print(json.dumps(row | {"worked": row["answer"] if index < WORKED_ROWS else ""}), file=file)


if __name__ == "__main__":
    main()
