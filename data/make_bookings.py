"""Generate the course's restaurant bookings from templates. No real person wrote or made them.

Run `python data/make_bookings.py` to write the three files beside this script again. The seed is
fixed, so the bytes do not change. No booking occurs twice, within a file or across files.
"""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FIELDS = {
    "city": "Lisbon Porto Madrid Paris Berlin Vienna Dublin Oslo Rome Prague Athens London",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "time": "noon 1pm 2pm 5pm 6pm 7pm 8pm 9pm",
    "guests": "two three four five six seven eight nine",
    "food": "Thai Greek Italian Indian Mexican Korean Turkish French vegan seafood",
}
PHRASES = {
    "city": ["in {}", "somewhere in {}", "in central {}"],
    "day": ["on {}", "this {}", "next {}"],
    "time": ["at {}", "around {}", "from {}"],
    "guests": ["for {}", "for {} people", "for a party of {}"],
    "food": ["with {} food", "serving {} dishes", "with a good {} menu"],
}
OPENINGS = ["I need a table", "Please book a table", "Find me a place", "We would like dinner"]
QUESTIONS = {
    "city": ["Which city are you in?", "Where would you like to eat?"],
    "day": ["Which day suits you?", "For which day?"],
    "time": ["What time would you like?", "At what time?"],
    "guests": ["How many people are coming?", "For how many guests?"],
}
CONFIRMATIONS = [
    "Booked: {guests} guests in {city} on {day} at {time}.",
    "Your table for {guests} in {city} is booked for {day} at {time}.",
]
THANKS = ["Thank you!", "Great, thanks.", "Perfect, that is all."]
FAREWELLS = ["Enjoy your meal.", "You are welcome. Goodbye!"]

Booking = dict[str, str]
Row = dict[str, Any]


def ask(rng: random.Random, booking: Booking, fields: list[str]) -> str:
    """A customer's sentence that mentions the fields in a random order."""
    order = rng.sample(fields, len(fields))
    phrases = [rng.choice(PHRASES[field]).format(booking[field]) for field in order]
    return f"{rng.choice(OPENINGS)} {' '.join(phrases)}."


def record(rng: random.Random, booking: Booking) -> Row:
    return {"text": ask(rng, booking, list(FIELDS)), **booking}


def request(rng: random.Random, booking: Booking) -> Row:
    guests = FIELDS["guests"].split().index(booking["guests"]) + 2
    ticket = f"{booking['city']} | {booking['day'][:3]} {booking['time']} | {guests} guests"
    return {"prompt": ask(rng, booking, list(QUESTIONS)), "answer": ticket}


def dialogue(rng: random.Random, booking: Booking) -> Row:
    missing = rng.sample(list(QUESTIONS), rng.choice([0, 1, 1, 2]))
    lines = [ask(rng, booking, [field for field in QUESTIONS if field not in missing])]
    for field in missing:
        reply = rng.choice(PHRASES[field]).format(booking[field])
        lines += [rng.choice(QUESTIONS[field]), f"{reply[0].upper()}{reply[1:]}."]
    lines.append(rng.choice(CONFIRMATIONS).format(**booking))
    if len(missing) < 2:
        lines += [rng.choice(THANKS), rng.choice(FAREWELLS)]
    speakers = itertools.cycle(["Customer", "Agent"])
    return {"turns": [{"speaker": next(speakers), "text": line} for line in lines]}


def bookings(rng: random.Random) -> Iterator[Booking]:
    """Bookings that differ in more than the food, which only the records mention."""
    choices = list(itertools.product(*(FIELDS[field].split() for field in QUESTIONS)))
    rng.shuffle(choices)
    for values in choices:
        yield dict(zip(QUESTIONS, values, strict=True), food=rng.choice(FIELDS["food"].split()))


def write(folder: Path) -> None:
    rng = random.Random(0)
    stream = bookings(rng)
    for make, count in [(record, 2500), (request, 500), (dialogue, 500)]:
        rows = [json.dumps(make(rng, next(stream))) + "\n" for _ in range(count)]
        (folder / f"booking_{make.__name__}s.jsonl").write_bytes("".join(rows).encode())


if __name__ == "__main__":
    write(Path(__file__).parent)
