import math
import re
import shutil
from dataclasses import replace
from itertools import starmap

import numpy as np
import pytest

from retro import RetroModel
from retro.corpus.corpus import Document
from retro.evaluation.overlap import chunk_overlaps
from retro.evaluation.scores import score
from retro.evaluation.summary import estimates, summarize
from retro.retrieval.build.prepare import prepare
from tests.helpers import documents, run_command
from tests.retrieval.databases import prose, settings, texts_in


def test_intervals_hold_the_true_value_19_times_in_20(monkeypatch):
    monkeypatch.setattr("retro.evaluation.summary.RESAMPLES", 200)
    rng, hits = np.random.default_rng(0), []
    for _ in range(200):
        size = rng.integers(50, 500, 80)
        random = size * math.log(2) * rng.uniform(1, 3, 80)
        real = random * rng.uniform(0.89, 0.91, 80)
        found = estimates({"bytes": size, "tokens": size, "retrieval": real, "random": random})
        gain, bits = (found["intervals"][name] for name in ("gain", "random"))
        assert gain[1] - gain[0] < 0.01  # as only a paired comparison is
        hits.append([gain[0] < 0.1 < gain[1], bits[0] < 2 < bits[1]])
    assert np.mean(hits, axis=0) == pytest.approx([0.95, 0.95], abs=0.045)


def test_one_document_has_no_interval_and_none_no_figure():
    for tokens, gain in ((4, 0.5), (0, None)):
        totals = {"bytes": [8], "tokens": [tokens], "retrieval": [1.0], "random": [2.0]}
        found = estimates({name: np.array(x) for name, x in totals.items()})
        assert (found["gain"], found["intervals"]["gain"]) == (gain, None)


def test_each_threshold_counts_the_chunks_that_a_string_search_keeps(trained, database):
    table = database.tables.of_split("validation")
    scores, overlaps = score(RetroModel.from_pretrained(trained), table), []

    def spelt(tokens):
        return "".join(chr(token) for token in tokens if token >= 0)

    for number, chunk in enumerate(map(spelt, scores.tokens)):
        near = [spelt(row) for row in table.neighbors(np.array(number), 10)]
        # A document's last token is followed by nothing, so no suffix ends with it.
        near += (spelt(table.source.document(n)[2][:-1]) for n in table.source.present)
        runs = (chunk[start:end] for end in range(9) for start in range(end + 1))
        longest = max(len(run) for run in runs if any(run in text for text in near))
        overlaps.append(longest / len(chunk))
    assert chunk_overlaps(table).tolist() == overlaps
    for row in summarize(scores)["by_overlap"]:
        kept = np.array(overlaps) <= row["alpha"]
        size = len(database.tokenizer.decode(scores.tokens[kept][scores.is_scored[kept]]))
        bits = scores.losses["random"][kept].sum() / math.log(2)
        assert row["chunk_fraction"] == kept.mean()
        assert row["random"] == (pytest.approx(bits / size) if size else None)


def test_planted_documents_raise_the_gain_and_a_warning(trained, database, tmp_path):
    corpus = [Document(f"{number}", prose(number)) for number in range(80)]
    ignoring = settings(near_duplicates="ignore", validation_fraction=0.25)
    db = prepare(corpus, tmp_path / "db", ignoring, database.tokenizer)
    held_out = list(texts_in(db.tables.of_split("validation").text).values())
    others = db.tables.for_documents(
        [Document(f"x{n}", x) for n, x in enumerate(held_out[10:])], tmp_path / "other"
    )
    rows = summarize(score(RetroModel.from_pretrained(trained), others))["by_overlap"]
    low, high = rows[1]["intervals"]["gain"]  # two tokens in a chunk of 8, as 0.125 is in one of 16
    command = "eval", trained, "--db", db.path, "--precision", 32, "--json"
    before = run_command(*command).json()
    db.add({f"planted-{number}": text for number, text in enumerate(held_out[:10])})
    after = run_command(*command, "--report", tmp_path / "page.html", "--no-sweep").json()

    assert (before["warnings"], after["leakage"]["documents"]) == ([], 10)
    assert "Possible leakage" in (tmp_path / "page.html").read_text()
    assert after["by_overlap"][-1]["gain"] > before["by_overlap"][-1]["gain"] + 0.05
    assert low < after["by_overlap"][1]["gain"] < high


def test_a_part_of_a_database_gives_what_one_built_from_it_would(database, tmp_path):
    whole = database.tables.of_split("validation")
    again = database.tables.search_again(whole.text, tmp_path / "all")
    assert np.array_equal(again.places, whole.places)

    small, part = (
        database.tables.search_again(whole.text, tmp_path / f"{x}", x) for x in (0.1, 0.5)
    )
    kept = texts_in(part.source)
    assert set(texts_in(small.source)) < set(kept)
    assert len(kept) == whole.source.num_present // 2
    corpus, everything = starmap(Document, kept.items()), settings(validation_fraction=0)
    built = prepare(corpus, tmp_path / "db", everything, database.tokenizer)
    joined = built.tables.for_documents(
        starmap(Document, texts_in(whole.text).items()), tmp_path / "text"
    )
    chunks = np.arange(whole.text.num_chunks)
    assert np.array_equal(part.neighbors(chunks, 10), joined.neighbors(chunks, 10))


def test_sweeps_and_a_baseline_are_in_every_table(trained, database, tmp_path):
    model = RetroModel.from_pretrained(trained)
    fewer = RetroModel(replace(model.config, num_neighbors=1))
    fewer.load_state_dict(model.state_dict())
    fewer.save_pretrained(tmp_path / "fewer")
    command = "eval", trained, "--db", database.path, "--baseline", tmp_path / "fewer"
    found = run_command(*command, "--json", "--report", tmp_path / "page.html").json()

    by_neighbors = {row.pop("num_neighbors"): row for row in found["by_neighbors"]}
    assert by_neighbors[1] == pytest.approx(found["baseline"], rel=1e-4)
    assert by_neighbors[model.config.num_neighbors] == found["retrieval"] != by_neighbors[10]
    least, *_, whole = found["by_database"]
    assert least["loss"] > whole["loss"] == found["retrieval"]["loss"]
    assert found["by_overlap"][-1]["baseline"] == pytest.approx(found["baseline"]["bits_per_byte"])
    page = (tmp_path / "page.html").read_text()
    parts = re.findall("<table>.*?</table>|<figure>.*?</figure>", page, flags=re.DOTALL)
    assert ["baseline" in part.lower() for part in parts] == [True] * 8 + [False]  # it has no run
    assert run_command(*command, "--sweep").stdout.count("Baseline ") == 7


@pytest.mark.parametrize("ending", ["", "\n# x\n"])
def test_training_text_is_leakage_and_never_counts_as_new(trained, database, tmp_path, ending):
    name = database.tables.of_split("train").text.document_id(0)
    (tmp_path / "copy.txt").write_text(dict(documents())[name] + ending)
    command = "eval", trained, "--db", database.path, "--data", tmp_path / "copy.txt"
    assert "Possible leakage: 100%" in run_command(*command).stdout
    rows = run_command(*command, "--json").json()["by_overlap"]
    assert [row["chunk_fraction"] for row in rows] == [0, 0, 0, 0, 1]


def test_a_baseline_in_other_windows_is_named(trained, database):
    model, table = RetroModel.from_pretrained(trained), database.tables.of_split("validation")
    scores = score(model, table)
    usual = summarize(scores, scores)["warnings"]
    *same, warning = summarize(scores, replace(scores, sequence_length=8))["warnings"]
    assert same == usual
    assert "windows of 8 tokens" in warning


def test_a_report_that_cannot_be_written_loses_no_scores(trained, database, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "metrics.csv").write_text("step;train_loss\n1;2,5\n")
    command = "eval", run, "--db", database.path, "--no-sweep", "--report"
    early = run_command(*command, run / "metrics.csv/page.html")
    assert (early.status, early.stdout, "inside the file" in early.stderr) == (2, "", True)
    late = run_command(*command, tmp_path / "page.html")
    assert (late.status, "metrics.csv" in late.stderr) == (2, True)
    assert "With real neighbours" in late.stdout
