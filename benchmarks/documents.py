"""How the time and memory of reading a document grow with its size, for several layouts.

    python -m benchmarks.documents [--size N]

Each file is read in a process of its own. Time is the CPU's, and memory is the rise of the peak.
"""

import argparse
import io
import multiprocessing
import resource
import tempfile
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from retro.corpus.corpus import Corpus

WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
RUN = "<w:r><w:t>word </w:t></w:r>"
PARAGRAPH = f"<w:p>{RUN}</w:p>"


def docx(body: str) -> bytes:
    """Build a DOCX file around the XML of its body."""
    file = io.BytesIO()
    link = '<Relationship Id="a" Type="/officeDocument" Target="document.xml"/>'
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("_rels/.rels", f"<Relationships>{link}</Relationships>")
        xml = f'<w:document xmlns:w="{WORD}"><w:body>{body}</w:body></w:document>'
        archive.writestr("document.xml", xml)
    return file.getvalue()


PAGES: dict[str, Callable[[int], str]] = {
    "paragraphs": lambda n: "<p>word" * n,
    "one long cell, many rows": lambda n: "<table><tr><td>" + "word " * n + "<tr><td>word" * n,
    "wide cells": lambda n: "<table>" + "<tr><td colspan=1000 rowspan=1000>word" * n,
    "nested lists": lambda n: "<ul><li>word" * n,
    "nested tables": lambda n: "<table><tr><td>word" * n,
    "unclosed fonts": lambda n: "".join(f"<p><font size={x:07}>word" for x in range(n)),
    "misnested": lambda n: "<b>" + "<div>word" * n + "</b>" * n,
}
BODIES: dict[str, Callable[[int], str]] = {
    "paragraphs": lambda n: PARAGRAPH * n,
    "wide cells": lambda n: "<w:tbl>{}</w:tbl>".format(
        f'<w:tr><w:tc><w:tcPr><w:gridSpan w:val="{n}"/></w:tcPr>{PARAGRAPH}</w:tc></w:tr>' * n
    ),
    "nested tables": lambda n: f"<w:tbl><w:tr><w:tc>{PARAGRAPH}" * n + "</w:tc></w:tr></w:tbl>" * n,
    "nested wrappers": lambda n: "<w:p>" + f"<w:ins>{RUN}" * n + "</w:ins>" * n + "</w:p>",
}


def content(suffix: str, layout: str, size: int) -> bytes:
    return PAGES[layout](size).encode() if suffix == "html" else docx(BODIES[layout](size))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def read(path: Path, warm_up: Path) -> tuple[int, float, float]:
    """Return the characters read, the best of three times, and the megabytes taken."""
    list(Corpus((warm_up,)))
    before, times, peaks = peak_megabytes(), [], []
    for _ in range(3):
        start = time.process_time()
        characters = sum(len(document.text) for document in Corpus((path,)))
        times.append(time.process_time() - start)
        peaks.append(peak_megabytes() - before)
    return characters, min(times), peaks[0]


def measure(folder: Path, suffix: str, layout: str, size: int) -> tuple[int, float, float]:
    """Write a file of one layout and size, and `read` it in a new process."""
    path, warm_up = folder / f"large.{suffix}", folder / f"small.{suffix}"
    path.write_bytes(content(suffix, layout, size))
    warm_up.write_bytes(content(suffix, layout, 1))
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(read, path, warm_up).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=3000, help="elements in the smaller file")
    size = parser.parse_args().size
    print(f"| Layout | Characters at {size:,} and {10 * size:,} | Seconds | Growth | Peak MB |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for suffix, layouts in (("html", PAGES), ("docx", BODIES)):
            for layout in layouts:
                results = [measure(Path(folder), suffix, layout, n) for n in (size, 10 * size)]
                characters, seconds, memory = zip(*results, strict=True)
                print(
                    f"| {suffix.upper()}, {layout} | {characters[0]:,}, {characters[1]:,} "
                    f"| {seconds[0]:.3f}, {seconds[1]:.3f} | {seconds[1] / seconds[0]:.1f} "
                    f"| {memory[0]:.1f}, {memory[1]:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
