"""Search, answers and citations on a file in SQuAD's layout, with each article as a document.

python benchmarks/answers.py SQUAD.json OUT [STEP...] [--model MODEL]

Each step keeps its result in OUT, and is not repeated. The questions are the first of one seeded
shuffle, which OUT/questions.jsonl holds for `retro eval`.
"""

import argparse
import gzip
import json
import math
import random
import re
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import retro
from retro.answering.matching import holds_answer

SEARCHED, ASKED, SCORED = 2000, 300, 500
PARAMS = retro.SamplingParams(temperature=0, max_new_tokens=64)
Figures = dict[str, Any]


def share(outcomes: Sequence[Any]) -> float:
    return round(100 * statistics.mean(map(bool, outcomes)), 1)


class PlainBM25:
    """What a user would write instead: BM25 over the lower-case words of paragraphs."""

    def __init__(self, paragraphs: list[str]) -> None:
        self.paragraphs = paragraphs
        counts = [Counter(re.findall(r"\w+", text.lower())) for text in paragraphs]
        mean = statistics.mean(own.total() for own in counts)
        self.postings: dict[str, list[tuple[int, float]]] = {}
        for number, own in enumerate(counts):
            norm = 1.2 * (0.25 + 0.75 * own.total() / mean)
            for word, count in own.items():
                self.postings.setdefault(word, []).append((number, count / (count + norm)))

    def search(self, query: str, k: int) -> list[str]:
        scores: Counter[int] = Counter()
        for word in dict.fromkeys(re.findall(r"\w+", query.lower())):
            holders = self.postings.get(word, [])
            idf = math.log1p((len(self.paragraphs) - len(holders) + 0.5) / (len(holders) + 0.5))
            for number, weight in holders:
                scores[number] += idf * weight
        return [self.paragraphs[number] for number, _ in scores.most_common(k)]


class Squad:
    def __init__(self, path: Path, out: Path, model: str, asked: int) -> None:
        self.out, self.model, self.questions, paragraphs = out, model, [], []
        (out / "articles").mkdir(parents=True, exist_ok=True)
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            articles = json.load(file)["data"]
        for number, article in enumerate(articles):
            name = f"{number:03d}.txt"  # so that no file's name gives a hint
            texts = [paragraph["context"] for paragraph in article["paragraphs"]]
            (out / "articles" / name).write_text("\n\n".join(texts))
            paragraphs += texts
            for question in (x for paragraph in article["paragraphs"] for x in paragraph["qas"]):
                answers = [answer["text"] for answer in question["answers"]]
                self.questions.append((question["question"], answers, name))
        random.Random(0).shuffle(self.questions)
        records = ({"question": x, "answers": y} for x, y, _ in self.questions[:SCORED])
        (out / "questions.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
        self.asked, self.plain = self.questions[:asked], PlainBM25(paragraphs)
        self.db = retro.prepare(out / "articles", out / "db")

    @cached_property
    def engine(self) -> retro.Engine:
        return retro.Engine(self.model, self.db, max_batch_size=64)

    def recall(self, search: Callable[[str], list[str]]) -> Figures:
        found = [(search(question), answers) for question, answers, _ in self.questions[:SEARCHED]]
        hits = [[holds_answer(text, answers) for text in texts] for texts, answers in found]
        return {
            "first": share([any(row[:1]) for row in hits]),
            "top five": share([any(row) for row in hits]),
            "words": statistics.mean(len(text.split()) for texts, _ in found for text in texts),
        }

    def search(self) -> Figures:
        def checked(question: str) -> list[str]:
            passages = self.db.search(question)
            assert passages == self.db.search(question.lower())
            assert all(self.db.text(x.document)[x.start : x.end] == x.text for x in passages)
            return [passage.text for passage in passages]

        return {
            "retro": self.recall(checked),
            "plain": self.recall(lambda x: self.plain.search(x, 5)),
        }

    def rerank(self) -> Figures:
        return self.recall(lambda x: [y.text for y in self.db.search(x, rerank=True)])

    def replies(self, texts: list[str]) -> Figures:
        pairs = zip(texts, self.asked, strict=True)
        return {
            "contained": share([holds_answer(text, answers) for text, (_, answers, _) in pairs]),
            "tokens": statistics.mean(len(self.engine.tokenizer.encode(text)) for text in texts),
            "replies": texts,
        }

    def ask(self) -> Figures:
        found = self.engine.ask([question for question, *_ in self.asked], params=PARAMS)
        pairs = zip(found, (answers for _, answers, _ in self.asked), strict=True)
        right = [(x.citations, answers) for x, answers in pairs if holds_answer(x.text, answers)]
        return self.replies([answer.text for answer in found]) | {
            "right, and cited": share([x and holds_answer(x[0].text, y) for x, y in right]),
            "right, and unsupported": share([not citations for citations, _ in right]),
        }

    def pasted(self) -> Figures:
        prompts = [
            f"Context: {self.plain.search(x, 1)[0]}\n\nQuestion: {x}" for x, *_ in self.asked
        ]
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        alone = retro.Engine(self.engine.model, max_batch_size=64)
        return self.replies([answer.text for answer in alone.chat_batch(chats, params=PARAMS)])

    def removed(self) -> Figures:
        """Ask without each question's article. A filter scores as if it had been removed."""
        streams = []
        for question, _, article in self.asked:
            others = [name for name in self.db.ids() if name != article]
            streams.append(
                self.engine.stream_answer(question, None, PARAMS, document_prefixes=others)
            )
        begun = [next(stream) for stream in streams]  # so that they share a batch
        parts = [[first, *stream] for first, stream in zip(begun, streams, strict=True)]
        answers = [replace(own[-1], text="".join(x.text for x in own)) for own in parts]
        unsupported = share([not answer.citations for answer in answers])
        return self.replies([answer.text for answer in answers]) | {"unsupported": unsupported}


STEPS = ("search", "rerank", "ask", "pasted", "removed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("steps", nargs="*", default=STEPS, help=f"of {', '.join(STEPS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--asked", type=int, default=ASKED, metavar="N")
    arguments = parser.parse_args()
    squad = Squad(arguments.squad, arguments.out, arguments.model, arguments.asked)
    for step in arguments.steps:
        name = step if step in ("search", "rerank") else f"{step}-{Path(arguments.model).name}"
        if not (path := arguments.out / f"{name}.json").exists():
            path.write_text(json.dumps(getattr(squad, step)()))
        figures = json.loads(path.read_text())
        print(step, {name: x for name, x in figures.items() if name != "replies"}, flush=True)


if __name__ == "__main__":
    main()
