"""Makes the example's data: support tickets, each to be answered with the code word of its queue.

No model can know the code words beforehand. No ticket is in more than one of the three files.

    python tickets.py FOLDER
"""

import itertools
import json
import random
import sys
from pathlib import Path

SYSTEM = "Route the ticket."
# For each code word: things, and what may be wrong with any of them.
QUEUES = {
    "maple": (
        ["invoice", "bill", "payment", "refund", "receipt", "subscription fee"],
        ["is too high", "shows the wrong amount", "was charged twice", "lacks the tax", "is wrong"],
    ),
    "river": (
        ["parcel", "package", "delivery", "shipment", "order", "box"],
        [
            "never arrived",
            "is a week late",
            "went to a neighbour",
            "is stuck in transit",
            "is lost",
        ],
    ),
    "stone": (
        ["password", "login", "account", "username", "security code", "profile"],
        ["is locked", "was hacked", "is not accepted", "needs a reset", "has expired"],
    ),
    "tiger": (
        ["screen", "battery", "keyboard", "charger", "speaker", "laptop"],
        ["is cracked", "gets very hot", "will not turn on", "makes a noise", "is broken"],
    ),
}
# Of each queue's 30 tickets.
SHARES = {"train": slice(0, 18), "validation": slice(18, 20), "test": slice(20, 30)}

Message = dict[str, str]


def conversation(ticket: str, word: str) -> list[Message]:
    return [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": ticket},
        {"role": "assistant", "content": word},
    ]


def write_files(folder: Path, seed: int = 0) -> None:
    """Writes train.jsonl, validation.jsonl and test.jsonl."""
    generator = random.Random(seed)
    rows: dict[str, list[list[Message]]] = {name: [] for name in SHARES}
    for word, (things, faults) in QUEUES.items():
        tickets = [f"My {thing} {fault}." for thing, fault in itertools.product(things, faults)]
        generator.shuffle(tickets)
        for name, share in SHARES.items():
            rows[name] += [conversation(ticket, word) for ticket in tickets[share]]
    folder.mkdir(parents=True, exist_ok=True)
    for name, conversations in rows.items():
        lines = [json.dumps({"messages": messages}) + "\n" for messages in conversations]
        (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_files(Path(sys.argv[1]))
