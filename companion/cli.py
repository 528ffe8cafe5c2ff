"""The `companion` command. It only parses arguments; each command imports its work when called."""

import errno
import io
import runpy
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import companion
from companion.comparison import DEFAULT_BATCH_SIZE, DEFAULT_LIMIT, DEFAULT_MAX_LENGTH
from companion.embeddings import DEFAULT_STEPS
from companion.errors import CompanionError, UsageError, printable
from companion.heap import share_one_heap, use_huge_pages

_OVERWRITE = "Replace this command's own files in the output, and no others."
_COURSE_MODULES = {
    "jupyter_client", "nbclient", "nbconvert", "nbformat", "papermill", "platformdirs", "jupyterlab"
}  # fmt: skip


def _say(text: object) -> None:
    click.echo(printable(text))


class _Commands(click.Group):
    """Turns an expected failure into one message and an exit code."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        # On Windows, click would take a token such as [PAD] for a glob. Each command expands the
        # arguments that are paths by itself.
        return super().main(*arguments, windows_expand_args=False, **options)

    def invoke(self, ctx: click.Context) -> Any:
        # A polite kill gets the same clean-up as Ctrl-C.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name must not crash a summary
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(str(error)) from None
        except CompanionError as error:
            raise click.ClickException(str(error)) from None
        except BrokenPipeError:
            raise  # click ends quietly when the output is piped to a command such as head
        except OSError as error:
            place = f" ({error.filename})" if error.filename else ""
            message = f"{error.strerror or error}{place}."
            if error.errno == errno.ENOSPC:
                message += " Free some space, or set TMPDIR to a folder on another disk."
            raise click.ClickException(printable(message)) from None
        except KeyboardInterrupt:
            raise click.ClickException(
                "Interrupted. Nothing is left half-written; run the command again."
            ) from None
        except ModuleNotFoundError as error:
            if error.name not in _COURSE_MODULES:
                raise
            raise click.ClickException(
                f"This command needs {error.name}, which comes with the course extra. "
                'In the project\'s folder, run: pip install ".[course]"'
            ) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="finetune-clinic")
def main() -> None:
    """Fine-tune Clinic: lessons on why fine-tuning fails, and tools that fix it."""


@main.command()
@click.option("--to", type=Path, metavar="DIR", help="Also copy it all to a folder to hand round.")
@click.option("--overwrite", is_flag=True, help="Replace the course's files in DIR, and no others.")
def fetch(to: Path | None, overwrite: bool) -> None:
    """Download every model and data set, for offline use."""
    from companion.course.downloads.fetch import export, fetch_all

    fetch_all(_say)
    _say("Everything is cached.")
    if to:
        export(to, overwrite=overwrite)
        _say(f"Copied to {to}. To use it, set COMPANION_CACHE to that folder or a copy of it.")


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, metavar="[DIR] [JUPYTER OPTIONS]")
def lab(arguments: tuple[str, ...]) -> None:
    """Open the lessons in JupyterLab.

    The lessons, docs and scripts that DIR lacks are copied there first; your edits are never
    replaced. With no DIR, a checkout is opened as it is, and an installed package uses
    ./finetune-clinic-lessons. Other options, such as --no-browser, go to JupyterLab.
    """
    import jupyterlab  # noqa: F401 (a clear message now, if it is missing)

    from companion.course.runner.lab import open_lab

    if arguments and not arguments[0].startswith("-"):
        open_lab(Path(arguments[0]), arguments[1:], _say)
    else:
        open_lab(None, arguments, _say)


@main.command()
@click.argument("lessons", nargs=-1, metavar="[LESSON]...")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="build/course",
    show_default=True,
    metavar="DIR",
    help="Where the executed notebooks, their HTML, junit.xml and summary.json go.",
)
@click.option(
    "-p", "--parameter", nargs=2, multiple=True, metavar="NAME VALUE", help="Set a parameter."
)
@click.option("--overwrite", is_flag=True, help="Replace notebooks in DIR that have other cells.")
@click.option("--solutions", is_flag=True, help="Put in the exercises' solutions, which must pass.")
def run(
    lessons: tuple[str, ...], out: Path, parameter: tuple[tuple[str, str], ...], **options: Any
) -> None:
    """Execute lessons, and report each one's time and memory.

    A LESSON is a number such as 01, or the path of a notebook, or a glob. None means all.
    """
    from companion.course.runner import runner

    results = runner.run(lessons, out, dict(parameter), say=_say, **options)
    failed = sum(result.failure is not None for result in results)
    _say(f"\nThe pages are in {out}\n{len(results) - failed} passed, {failed} failed")
    sys.exit(1 if failed else 0)


def _corpus_options(command: Callable[..., None]) -> Callable[..., None]:
    """What every command that reads a corpus takes."""
    for option in (
        click.option("--overwrite", is_flag=True, help=_OVERWRITE),
        click.option("--encoding", help="For files in a legacy encoding, such as cp1252."),
        click.option("--column", metavar="NAME", help="The column to read, if it is not obvious."),
        click.argument("sources", nargs=-1, required=True, type=Path, metavar="SOURCE..."),
    ):
        command = option(command)
    return command


@main.command()
@_corpus_options
@click.option("--out", required=True, metavar="DIR", help="The folder to write.")
@click.option("--model", metavar="MODEL", help="Also try the examples under its chat template.")
@click.option(
    "--validation",
    type=float,
    default=0.1,
    show_default=True,
    help="How much to hold out: a share, or a number of examples.",
)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--group", multiple=True, metavar="NAME", help="Never split a value of this column.")
@click.option("--rename", nargs=2, multiple=True, metavar="OLD NEW", help="Read OLD as NEW.")
@click.option(
    "--ignore", multiple=True, metavar="NAME", help="Leave out a column, key, part or speaker."
)
@click.option(
    "--keep", nargs=2, multiple=True, metavar="NAME VALUE", help="Keep only rows with this value."
)
@click.option("--assistant", multiple=True, metavar="NAME", help="The speaker to learn from.")
def prepare(
    sources: tuple[Path, ...],
    rename: tuple[tuple[str, str], ...],
    keep: tuple[tuple[str, str], ...],
    **options: Any,
) -> None:
    """Check conversations, and write train.jsonl and validation.jsonl for TRL.

    A SOURCE holds chats, prompts and answers, or preferences. It is a JSON, CSV, Excel, Parquet or
    text file, a folder, a glob, or a hub data set as hf:OWNER/NAME[:CONFIG[:SPLIT]]. The options
    from --group on may be repeated.
    """
    values = {name: [value for other, value in keep if other == name] for name, _ in keep}
    _say(companion.prepare(sources, rename=dict(rename), keep=values, **options))


@main.command()
@_corpus_options
@click.option("--out", required=True, metavar="DIR", help="The folder to write.")
@click.option("--vocab-size", type=click.IntRange(1), default=32000, show_default=True)
@click.option("--pad-token", metavar="TOKEN", help='Add a pad token, such as "<pad>".')
@click.option(
    "--user-token",
    "user_tokens",
    multiple=True,
    metavar="TOKEN",
    help="Add a token that is never split. May be repeated.",
)
@click.option(
    "--memory-mb",
    type=int,
    default=2000,
    show_default=True,
    help="Rare words are sampled to stay under this.",
)
def train_tokenizer(sources: tuple[Path, ...], **options: Any) -> None:
    """Train a Llama tokenizer on a corpus of any size.

    A SOURCE holds text or conversations. It is a text, CSV or JSON file (compressed or not), a
    Parquet, Arrow or Excel file, a folder, a glob, a hub data set as
    hf:OWNER/NAME[:CONFIG[:SPLIT]], or a table from count-words.
    """
    share_one_heap()  # sentencepiece can then reuse all the memory that counting has freed.
    _say(companion.train_tokenizer(sources, **options))


@main.command()
@_corpus_options
@click.option("--out", required=True, metavar="FILE.parquet", help="The table to write.")
def count_words(sources: tuple[Path, ...], **options: Any) -> None:
    """Count the words of one shard, for train-tokenizer to merge with others."""
    _say(companion.count_words(sources, **options))


@main.command()
@click.argument("model_file")
@click.option("--out", required=True, metavar="DIR", help="The folder to write.")
@click.option("--overwrite", is_flag=True, help=_OVERWRITE)
def convert_tokenizer(**options: Any) -> None:
    """Turn a tokenizer.model into a folder that transformers reads too."""
    _say(f"Wrote and verified {companion.convert_tokenizer(**options)}")


def _adaptation_options(command: Callable[..., None]) -> Callable[..., None]:
    """What extend and transplant both take."""
    for option in (
        click.option("--seed", type=int, default=0, show_default=True),
        click.option(
            "--steps",
            type=click.IntRange(0),
            default=DEFAULT_STEPS,
            show_default=True,
            help="Effort spent on the new embeddings. 0 is closed-form; more is better and slower.",
        ),
        click.option("--out", required=True, metavar="DIR", help="The folder to write."),
    ):
        command = option(command)
    return _corpus_options(command)


@main.command()
@click.argument("model")
@_adaptation_options
@click.option("--new-tokens", required=True, type=click.IntRange(1), help="How many to learn.")
def extend(model: str, sources: tuple[Path, ...], **options: Any) -> None:
    """Teach a pretrained model new tokens, learned from a corpus.

    MODEL is a folder or a name on the hub. A SOURCE is as for train-tokenizer.
    """
    use_huge_pages()
    _say(companion.extend(model, sources, **options))


@main.command()
@click.argument("model")
@click.argument("tokenizer")
@_adaptation_options
def transplant(model: str, tokenizer: str, sources: tuple[Path, ...], **options: Any) -> None:
    """Move a pretrained model onto a different tokenizer.

    MODEL and TOKENIZER are folders or names on the hub. A SOURCE is as for train-tokenizer.
    """
    use_huge_pages()
    _say(companion.transplant(model, tokenizer, sources, **options))


@main.command()
@click.argument("target", metavar="FOLDER|SCRIPT.py")
@click.argument("arguments", nargs=-1, metavar="[-- SCRIPT'S ARGUMENTS]")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def check(target: str, arguments: tuple[str, ...], as_json: bool) -> None:
    """Name what is wrong with a saved tokenizer, model or adapter, a log, or a training script.

    In Trainer's output folder or a checkpoint, the log is judged too. A script is really run, up to
    trainer.train(), and is checked there in place of training. The exit code is 1 if a finding is
    an error.
    """
    report = companion.check(target, arguments=arguments)
    click.echo(report.to_json() if as_json else printable(report))
    sys.exit(0 if report.ok else 1)


@main.command()
@click.argument("model")
@click.option("--data", required=True, metavar="FILE", help="Examples that it was not trained on.")
@click.option("--base", metavar="MODEL", help="What it was tuned from. An adapter names its own.")
@click.option("--train", metavar="FILE", help="The training data, which tells more causes apart.")
@click.option("--log", metavar="PATH", help="trainer_state.json, if it is not in or beside MODEL.")
@click.option("--general", metavar="FILE", help="Examples of what it must not forget.")
@click.option("--metric", metavar="FILE.py:NAME", help="Your function of a reply and a reference.")
@click.option("--prompt-format", metavar="TEXT", help="Text around {prompt}, for the template.")
@click.option("--limit", default=DEFAULT_LIMIT, show_default=True, help="Most examples to use.")
@click.option(
    "--max-length", default=DEFAULT_MAX_LENGTH, show_default=True, help="Leave out longer chats."
)
@click.option("--max-new-tokens", type=int, help="By default, twice the longest reference.")
@click.option("--batch-size", default=DEFAULT_BATCH_SIZE, show_default=True)
@click.option("--column", metavar="NAME", help="The column to read, if it is not obvious.")
@click.option("--encoding", help="For files in a legacy encoding, such as cp1252.")
@click.option("--out", metavar="PAGE.html", help="Also write the curves and replies as a page.")
@click.option("--overwrite", is_flag=True, help="Replace that page.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def compare(metric: str | None, prompt_format: str | None, as_json: bool, **options: Any) -> None:
    """Say whether a tuned model is better than its base, and if it is not, why.

    MODEL is Trainer's output folder, a checkpoint, an adapter or a whole model. The data holds
    chats, prompts and answers, preferences or plain text, in any file that prepare reads. In
    --prompt-format, \\n is a line break. The exit code is 1 if a finding is an error.
    """
    result = companion.compare(
        metric=_function(metric) if metric else None,
        prompt_format=prompt_format and prompt_format.replace("\\n", "\n"),
        **options,
    )
    click.echo(result.to_json() if as_json else printable(result))
    sys.exit(0 if result.ok else 1)


def _function(spec: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    if not Path(file).is_file() or not callable(function := runpy.run_path(file).get(name)):
        raise UsageError(f"--metric is a Python file, a colon and a function in it, not {spec}.")
    return function
