"""Time five ways of training a 32,000-piece tokenizer, each as a whole process.

    micromamba create -p build/nltk -c conda-forge --no-deps nltk_data
    python -m pip install gigabpe==0.1.0    # nothing else in the project uses it
    python benchmarks/train_tokenizer.py build/nltk/lib/nltk_data/corpora

The text is Machado de Assis, Europarl in 11 languages, Gutenberg and Reuters. The larger size is
ten copies, with made-up words added to some lines so that the distinct words keep growing.
Compression is measured on every hundredth line, which is held out.

We also read it as Parquet and as JSON Lines, with 40 lines in each row. Those runs, sentencepiece
and gigabpe take turns five times, and their figures and ratios are medians. The others are single
runs. Memory is the resident size, sampled every 20 ms. `train_new_from_iterator` starts
from Mistral's tokenizer, and is stopped at 4,000 MB. The docs' figures use the pinned versions.
"""

import functools
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import corpus
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from companion.course.machine.peak_memory import PeakMemory
from companion.tokenizer.train import LLAMA_OPTIONS

MAX_MB, MAX_SECONDS = 4000, 120  # for train_new_from_iterator only
RIVALS = {
    "sentencepiece": f"""
import sentencepiece
sentencepiece.SentencePieceTrainer.train(input=text, model_prefix=out + "/tokenizer",
    vocab_size=32000, max_sentence_length=2**30, **{LLAMA_OPTIONS})""",
    "gigabpe": """
import gigabpe
gigabpe.train_tokenizer([text], vocab_size=32000, output=out + "/tokenizer.json",
    pretokenizer="bytelevel")""",
    "SentencePieceBPETokenizer": """
from tokenizers import SentencePieceBPETokenizer
tokenizer = SentencePieceBPETokenizer()
tokenizer.train([text], vocab_size=32000, show_progress=False)
tokenizer.save(out + "/tokenizer.json")""",
    "train_new_from_iterator": """
from companion.course.retraining import llama_tokenizer
lines = (line.rstrip("\\n") for line in open(text, encoding="utf-8"))
llama_tokenizer().train_new_from_iterator(lines, 32000).save_pretrained(out)""",
}
# These take turns, so that a machine whose speed drifts slows all of them alike.
OURS = {"companion": ".txt", "companion, Parquet": ".parquet", "companion, JSON Lines": ".jsonl"}
PAIRED, ROUNDS = ("sentencepiece", "gigabpe", *OURS), 5


def run(method: str, text: Path, out: Path) -> tuple[float, float, str | None]:
    """Seconds, peak MB, and what the process printed (None if it was stopped at the cap)."""
    out.mkdir(exist_ok=True)
    if method in OURS:
        text = text.with_suffix(OURS[method])
        command = ["-m", "companion", "train-tokenizer", str(text), f"--out={out}", "--overwrite"]
    elif method == "count-words":
        command = ["-m", "companion", method, str(text), f"--out={out / 'counts.parquet'}"]
    else:
        command = [
            "-c",
            f"import sys; _, text, out = sys.argv{RIVALS[method]}",
            str(text),
            str(out),
        ]
    capped = method == "train_new_from_iterator"

    def stop_at_cap(megabytes: float) -> None:
        if capped and (megabytes > MAX_MB or time.perf_counter() - began > MAX_SECONDS):
            child.kill()

    began = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, *command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    with PeakMemory(child.pid, stop_at_cap) as peak:
        printed, _ = child.communicate()
    if child.returncode and not (capped and child.returncode < 0):
        raise SystemExit(f"{method} failed on {text.name}.")
    return time.perf_counter() - began, peak.megabytes, None if child.returncode else printed


def bytes_per_token(folder: Path, lines: list[str]) -> float:
    if (folder / "tokenizer.model").exists():
        encoded = SentencePieceProcessor(str(folder / "tokenizer.model")).encode(lines)
    else:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        encoded = [e.ids for e in tokenizer.encode_batch(lines, add_special_tokens=False)]
    return sum(len(line.encode()) for line in lines) / sum(map(len, encoded))


def pieces(folder: Path) -> list[str]:
    model = SentencePieceProcessor(str(folder / "tokenizer.model"))
    return [model.id_to_piece(i) for i in range(len(model))]


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def compare(corpora: Path, scratch: Path, copies: int) -> None:
    text = scratch / "corpus.txt"
    held_out = corpus.write(corpora, text, copies)
    corpus.write_documents(text)
    print(f"\n{text.stat().st_size / 1e6:.0f} MB")
    rounds = [{m: run(m, text, scratch / m) for m in PAIRED} for _ in range(ROUNDS)]
    for method in (*OURS, *RIVALS):
        runs = [r[method] for r in rounds if method in r] or [run(method, text, scratch / method)]
        seconds = statistics.median(r[0] for r in runs)
        megabytes = statistics.median(r[1] for r in runs)
        printed = runs[0][2]
        result = "stopped at the cap"
        if printed is not None:
            result = f"{bytes_per_token(scratch / method, held_out):.3f} bytes a token"
        print(f"  {method:<26} {seconds:6.1f} s {megabytes:6,.0f} MB  {result}", flush=True)
        if method == "companion" and printed:
            print("   ", *printed.splitlines()[1:-1])
    for rival in "sentencepiece", "gigabpe":
        speed = spread([r[rival][0] / r["companion"][0] for r in rounds])
        memory = spread([r["companion"][1] / r[rival][1] for r in rounds])
        print(f"  Against {rival}: {speed} times its speed, in {memory} of its memory")
    for form in list(OURS)[1:]:
        seconds_ratio = spread([r[form][0] / r["companion"][0] for r in rounds])
        print(f"  {form}: {seconds_ratio} of plain text's time")
    same = all(pieces(scratch / ours) == pieces(scratch / "sentencepiece") for ours in OURS)
    print(f"  Same pieces as sentencepiece, in the same order: {same}")


def hard_cases() -> Iterator[tuple[str, str, Iterator[str]]]:
    """For each, what it is, the method that it is hard for, and its text."""
    rng = random.Random(0)
    han = [chr(0x4E00 + i) for i in range(5000)]

    def text(alphabet: list[str] | str, length: int) -> str:
        return "".join(rng.choices(alphabet, k=length))

    word = functools.partial(text, string.ascii_letters, 14)
    pairs = (f"{word()} {word()}\n" for _ in range(2_500_000))
    yield "5 million unique strings", "companion", pairs
    yield "one line of random Chinese", "companion", (text(han, 10_000) for _ in range(3000))
    short_words = (text(string.ascii_lowercase, 5) + " " for _ in range(20_000_000))
    yield "counting 20 million random five-letter words", "count-words", short_words


def main(corpora: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for copies in (1, 10):
            compare(corpora, scratch, copies)
        print("\nAt the default cap of 2,000 MB")
        for label, method, parts in hard_cases():
            with (scratch / "hard.txt").open("w", encoding="utf-8") as file:
                file.writelines(parts)
            seconds, megabytes, _ = run(method, scratch / "hard.txt", scratch / method)
            size = (scratch / "hard.txt").stat().st_size / 1e6
            print(f"  {label}, {size:.0f} MB: {seconds:.1f} s, {megabytes:,.0f} MB", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
