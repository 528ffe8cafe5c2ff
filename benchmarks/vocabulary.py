"""Measure `companion extend` and `transplant` on SmolLM2-135M, beside other ways to embed tokens.

    micromamba create -p build/nltk -c conda-forge --no-deps nltk_data
    python benchmarks/vocabulary.py build/nltk/lib/nltk_data/corpora [PART ...]

The parts are portuguese, german, greek, transplant, german-transplant, seeds, larger (which is
SmolLM2-360M), speed, control and curve; none means all. All of it takes over an hour. Each finished
row is kept in build/vocabulary, so a run can be resumed; delete that folder to measure afresh.

Portuguese is Machado de Assis, with three whole novels held out. German and Greek are Europarl,
with the last day of debate held out. Tokens and round trips are counted on all the held-out text.
Bits per byte is measured by stock transformers, in float32, on 50 kB of random passages from it,
on 15 kB of Wikipedia's English (BoolQ's passages), and on 15 kB of another domain, which
languages.py describes. Next-token training changes only the new embeddings, at the best of six
learning rates. Seconds are for the whole command, on otherwise idle cores with the pinned versions.

For the speed of generation, each model samples 64 tokens after each of 32 held-out openings, in
batches of 16, and the models take turns.
"""

import functools
import json
import math
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import baselines
import languages
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from companion.embeddings import DEFAULT_STEPS

MODEL, LARGER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"
WORK = Path("build/vocabulary")
Pair = tuple[Any, Any]  # a model and its tokenizer


def load(name: str | Path = MODEL) -> Pair:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def measure(model: Any, tokenizer: Any, texts: list[str]) -> dict[str, float]:
    rows = tokenizer(texts, add_special_tokens=False).input_ids
    nats, size = 0.0, len("".join(texts).encode())
    for ids in rows:
        row = torch.tensor([tokenizer.bos_token_id, *ids])
        logits = model(row[None]).logits[0, :-1]
        nats += torch.nn.functional.cross_entropy(logits, row[1:], reduction="sum").item()
    return {"bytes": size, "tokens": sum(map(len, rows)), "bits": nats / math.log(2) / size}


class Language:
    def __init__(self, corpora: Path, name: str) -> None:
        self.name, self.folder = name, WORK / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.train, self.held_out = languages.split(corpora, name)
        self.corpus = self.folder / "train.txt"
        self.corpus.write_text("\n".join(self.train), encoding="utf-8")
        self.tests = {
            "held out": languages.passages(self.held_out, 50),
            "English": languages.passages(languages.english(), 15),
        }
        if other := languages.other_domain(corpora, name):
            self.tests["other domain"] = languages.passages(other, 15)
        self.untouched = "untouched"  # the row that the others are compared with

    def kept(self, name: str, compute: Callable[[], Any]) -> Any:
        file = self.folder / f"{name}.json"
        if not file.exists():
            file.write_text(json.dumps(compute()))
        return json.loads(file.read_text())

    def row(self, name: str, make: Callable[[], Pair], seconds: float | None = None) -> None:
        def scores() -> dict[str, Any]:
            pair = make()
            return {test: measure(*pair, texts) for test, texts in self.tests.items()}

        found, base = self.kept(name, scores), self.kept(self.untouched, scores)
        cells = [
            f"{test} {found[test]['bits']:.3f} ({found[test]['bits'] / base[test]['bits'] - 1:+.1%}"
            f", tokens {found[test]['tokens'] / base[test]['tokens'] - 1:+.1%})"
            for test in self.tests
        ]
        took = "" if seconds is None else f"{seconds:.0f} s"
        print(self.name, name, took, *cells, sep=" | ", flush=True)

    def command(self, name: str, *words: object) -> float:
        """Run a `companion` command as a whole process, and return its seconds."""

        def run() -> float:
            start = time.monotonic()
            line = [sys.executable, "-m", "companion", *words, "--out", self.folder / name]
            subprocess.run([*map(str, line), "--overwrite"], check=True)
            return time.monotonic() - start

        return self.kept(f"{name} seconds", run)

    def adapted(self, name: str, *words: object) -> float:
        seconds = self.command(name, *words)
        self.row(name, lambda: load(self.folder / name), seconds)
        return seconds

    def extend(self, steps: int) -> float:
        words = "extend", MODEL, self.corpus, "--new-tokens", 1000, "--steps", steps
        return self.adapted(f"extend {steps}", *words)

    def extended_tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.folder / f"extend {DEFAULT_STEPS}")

    def passages(self) -> list[str]:
        return languages.passages(self.train, 20_000)


def compare(language: Language) -> None:
    seconds = language.extend(DEFAULT_STEPS)
    new = language.extended_tokenizer()

    def resized() -> Pair:
        model, _ = load()
        model.resize_token_embeddings(len(new), mean_resizing=True)
        return model, new

    def trained(seconds: float) -> Pair:
        model, old = load()
        baselines.train_next_token(
            model, baselines.extension(old, new), language.passages(), seconds
        )
        return model, new

    language.row("mean_resizing", resized)
    language.row("mean of the pieces", functools.partial(trained, 0))
    language.row("next-token training", functools.partial(trained, seconds), seconds)

    old, bpe = AutoTokenizer.from_pretrained(MODEL), new.backend_tokenizer.model
    pieces = new.convert_ids_to_tokens(range(len(old), len(new)))
    rows, before = (t(language.held_out, add_special_tokens=False).input_ids for t in (new, old))
    print(
        f"{language.name}: all {len(''.join(language.held_out).encode()) / 1000:,.0f} held-out kB",
        f"{1 - sum(map(len, rows)) / sum(map(len, before)):.1%} fewer tokens",
        f"{sum(len(bpe.tokenize(piece)) > 1 for piece in pieces)} of {len(pieces)} unreachable",
        f"{sum(map(str.__ne__, new.decode(rows), language.held_out))} changed by a round trip",
        sep=" | ",
    )


def control(language: Language) -> None:
    def fitted() -> Pair:
        model, tokenizer = load()
        baselines.fit_outputs_only(model, tokenizer, language.passages(), DEFAULT_STEPS)
        return model, tokenizer

    language.row("control", fitted)


def curve(language: Language) -> None:
    for steps in (0, DEFAULT_STEPS, DEFAULT_STEPS * 2):
        language.extend(steps)


def seeds(language: Language) -> None:
    language.extend(DEFAULT_STEPS)
    for seed in (1, 2):
        words = "extend", MODEL, language.corpus, "--new-tokens", 1000, "--seed", seed
        language.adapted(f"extend with seed {seed}", *words)


def larger(language: Language) -> None:
    language.untouched = "untouched 360M"
    language.row(language.untouched, lambda: load(LARGER))
    language.adapted("extend 360M", "extend", LARGER, language.corpus, "--new-tokens", 1000)


def transplant(language: Language) -> None:
    language.command("tokenizer", "train-tokenizer", language.corpus, "--vocab-size", 8000)
    tokenizer = language.folder / "tokenizer"
    language.adapted("transplant", "transplant", MODEL, tokenizer, language.corpus)

    def swapped() -> Pair:
        model, new = load()[0], AutoTokenizer.from_pretrained(tokenizer)
        model.resize_token_embeddings(len(new))
        return model, new

    language.row("bare swap", swapped)


def speed(language: Language) -> None:
    """The models take turns, so that a slow minute on the machine is shared between them."""
    folders = {"untouched": MODEL} | {
        name: str(language.folder / name) for name in (f"extend {DEFAULT_STEPS}", "transplant")
    }

    prompts = [text[:100].rpartition(" ")[0] for text in language.tests["held out"][:32]]

    def generate(top_k: int) -> dict[str, list[float]]:
        pairs = {name: load(folder) for name, folder in folders.items()}
        totals = {name: [0.0, 0.0] for name in pairs}
        options = {"do_sample": True, "top_k": top_k, "min_new_tokens": 64, "max_new_tokens": 64}
        for batch in (prompts[:16], prompts[16:]):
            for name, (model, tokenizer) in pairs.items():
                tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
                inputs = tokenizer(batch, padding=True, return_tensors="pt")
                start = time.monotonic()
                ids = model.generate(**inputs, **options, pad_token_id=tokenizer.eos_token_id)
                totals[name][1] += time.monotonic() - start
                totals[name][0] += len("".join(tokenizer.decode(ids[:, -64:])))
        return totals

    for top_k in (0, 50):
        totals = language.kept(f"speed {top_k}", functools.partial(generate, top_k))
        rates = {name: characters / seconds for name, (characters, seconds) in totals.items()}
        for name, rate in rates.items():
            print(
                f"top_k={top_k} | {name} | {totals[name][0] / 64 / len(prompts):.2f} characters a "
                f"token | {rate:.0f} a second | {rate / rates['untouched']:.2f} times"
            )


PARTS = {
    **{name: (name, compare) for name in ("portuguese", "german", "greek")},
    "german-transplant": ("german", transplant),
    **{f.__name__: ("portuguese", f) for f in (transplant, seeds, larger, speed, control, curve)},
}


def main(corpora: str, *parts: str) -> None:
    transformers.logging.disable_progress_bar()
    for name, run in [PARTS[part] for part in parts or PARTS]:
        torch.manual_seed(0)
        language = Language(Path(corpora), name)
        language.row("untouched", load)
        run(language)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
