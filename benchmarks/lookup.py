"""Fine-tune a model on lookup questions, and ask it about facts that only the database holds.

Each fact is a document of its own. The people in the test's questions are in no training pair,
and a retrofit sees only the facts of the others.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

Facts = dict[tuple[str, str], str]  # from a person and a kind of fact to its value

SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
KINDS = ("locker number", "home town", "password")
TRAINING_PEOPLE, TEST_PEOPLE = 1000, 70


def word(rng: random.Random) -> str:
    return "".join(rng.choices(SYLLABLES, k=3))


def invent(rng: random.Random, people: list[str]) -> Facts:
    def value(kind: str) -> str:
        if kind == "locker number":
            return str(rng.randint(1000, 9999))
        if kind == "home town":
            return word(rng).title()
        return word(rng)

    return {(person, kind): value(kind) for person in people for kind in KINDS}


def write_lines(path: Path, records: list[dict[str, str]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_questions(path: Path, facts: Facts) -> Path:
    records = [
        {"prompt": f"Q: What is the {kind} of {person}? A:", "completion": f" {value}"}
        for (person, kind), value in facts.items()
    ]
    return write_lines(path, records)


def retro(*arguments: object) -> str:
    command = [sys.executable, "-m", "retro", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def prepare(db: Path, facts: Facts, base: str) -> Path:
    texts = [{"text": f"The {kind} of {person} is {x}."} for (person, kind), x in facts.items()]
    corpus = write_lines(db.with_suffix(".jsonl"), texts)
    retro("prepare", corpus, "--out", db, "--tokenizer", base)
    return db


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", metavar="MODEL", help="a model without retrieval")
    parser.add_argument("out", type=Path, metavar="DIR")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="for the fine-tuning")
    arguments = parser.parse_args()
    base, out, rng = arguments.base, arguments.out, random.Random(0)
    out.mkdir(parents=True, exist_ok=True)

    names = dict.fromkeys(word(rng).title() for _ in range(2 * (TRAINING_PEOPLE + TEST_PEOPLE)))
    people = list(names)[: TRAINING_PEOPLE + TEST_PEOPLE]
    known = invent(rng, people[TEST_PEOPLE:])
    db = prepare(out / "db", known, base)
    retro("retrofit", base, "--db", db, "--out", out / "retrofitted", "trainer.max_steps=10")
    pairs = write_questions(out / "pairs.jsonl", known)
    retro(
        *("train", "--init", out / "retrofitted", "--db", db, "--data", pairs),
        *("--out", out / "tuned", *arguments.overrides),
    )

    results: dict[str, Any] = {}
    for name in ("new", "changed"):  # the same people twice, with other values
        facts = invent(rng, people[:TEST_PEOPLE])
        db = prepare(out / f"db-{name}", known | facts, base)
        questions = write_questions(out / f"{name}.jsonl", facts)
        scores = json.loads(retro("eval", out / "tuned", "--db", db, "--data", questions, "--json"))
        results[name] = {x: scores[x]["exact_match"] for x in ("retrieval", "random", "off")}
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
