"""Shrink the word counts into the table that sentencepiece trains on.

Its time and memory follow the size of that table. Two steps make it smaller: one that changes
nothing in the result, and one, used only at the memory cap, that samples the rare words.
"""

from collections.abc import Iterator, Sequence

import pyarrow

from companion.tokenizer.count import Counts
from companion.tokenizer.export import literal_patterns

# sentencepiece never joins a digit to anything, nor a letter to punctuation. Cutting words there
# leaves every possible pair's count as it was, and makes `cat`, `cat,` and `cat.` one entry. The
# classes need not be complete: a boundary that is missed here is still respected there.
_LETTER = "[A-Za-zÀ-ÖØ-öø-ɏΆΈ-ΊΌΎ-ΡΣ-ώА-яก-ฺเ-๎ぁ-ゖァ-ヺ一-龥가-힣]"
_PUNCTUATION = r"[!-/:-@\[-`{-~“”‘’«»—–…。，、！？：；（）「」]"
_CUTS = [
    (f"({_LETTER})({_PUNCTUATION})", r"\1 \2"),
    (f"({_PUNCTUATION})({_LETTER})", r"\1 \2"),
    (r"[0-9\n]", r" \0 "),
]
# sentencepiece reads each of its own special pieces as one boundary mark; here a line end is that
# mark. It would skip a whole line that holds ▅, its sign for an unknown character.
RESERVED = "<unk>|</?s>|<0x[0-9A-F]{2}>|▅"
# The table's format cannot hold a tab. A line end stands in while training: no word holds one, and
# it sorts next to the tab, so ties break in the same way.
TAB = "\n"

# Bytes that sentencepiece needs for an entry, measured on random text, which is its worst case.
# Scripts of three bytes a character, such as Chinese, have far more distinct pairs.
_COST = "(60 + length(word) * if(strlen(word) > 2.5 * length(word), 270, 150))"
_UNIFORM = "((md5_number_lower(word) >> 11) + 1) / 2 ** 53"  # in (0, 1], the same on every machine


def build(counts: Counts, reserved: Sequence[str], budget_mb: int) -> str | None:
    """Make the table `training`, and return a note if words were left out to fit the budget."""
    boundaries = "|".join([*literal_patterns(reserved), RESERVED])
    cut = "word"
    for pattern, replacement in [(boundaries, "\n"), *_CUTS]:
        cut = f"regexp_replace({cut}, '{pattern}', '{replacement}', 'g')"
    counts.db.execute("CREATE TABLE training (word VARCHAR, count BIGINT)")
    # DuckDB cuts 2,048 words at once, in memory that its limit does not cover. Long runs of digits
    # would take a gigabyte, so each pass takes only a share of the words.
    passes = 1 + (counts.ask("SELECT max(strlen(word)) FROM counts") or 0) // 1000
    for share in range(passes):
        counts.db.execute(f"""
            INSERT INTO training FROM (
                SELECT unnest(CASE WHEN regexp_full_match(word, '▁{_LETTER}*') AND {not reserved}
                    THEN [word] ELSE string_split({cut}, ' ') END) AS word, count
                FROM counts WHERE hash(word) % {passes} = {share}
            ) WHERE word != ''
        """)
    counts.add_up("training")
    if (counts.ask(f"SELECT sum({_COST}) FROM training") or 0) <= budget_mb * 1e6:
        return None
    return _sample(counts, budget_mb * 1e6)


def _sample(counts: Counts, budget: float) -> str:
    """Keep every word seen `threshold` times. Keep a rarer one in proportion to its count.

    A kept rare word counts as `threshold`, so each pair's expected count is unchanged. Dropping
    all rare words instead would erase Chinese and Thai, where nearly every "word" occurs once.
    """
    by_count = counts.db.sql(f"SELECT count, sum({_COST}) FROM training GROUP BY count").fetchall()
    threshold = 2
    while sum(cost * min(1, count / threshold) for count, cost in by_count) > budget:
        threshold += 1 + threshold // 20
    before = counts.ask("SELECT count(*) FROM training")
    counts.db.execute(f"""
        CREATE OR REPLACE TABLE training AS SELECT word, greatest(count, {threshold}) AS count
        FROM training WHERE count >= {threshold} * {_UNIFORM}
    """)
    pruned = 1 - counts.ask("SELECT count(*) FROM training") / before
    return (
        f"to stay under the memory cap, words seen fewer than {threshold} times were sampled, "
        f"which pruned {pruned:.0%} of the table. Raise --memory-mb to keep more"
    )


def lines(counts: Counts) -> Iterator[bytes]:
    """`training` as sentencepiece's `text<TAB>count` entries. They outlive the connection.

    Each entry costs sentencepiece time, so words with the same count share one, provided that its
    split at spaces will part them again.
    """
    spelling = f"replace(replace(word, chr(10), '<unk>'), chr(9), '{TAB}')"
    can_share = "word LIKE '▁%' AND word NOT LIKE '%▁'"
    batches = []
    for rows in counts.slices("training"):
        entries = counts.db.sql(f"""
            SELECT encode(string_agg({spelling}, '') || chr(9) || count) FROM {rows}
            GROUP BY count, if({can_share}, (hash(word) % 64)::TEXT, '.' || word)
        """)
        batches += pyarrow.RecordBatchReader.from_stream(entries).read_all().to_batches(2**13)
    return (line for batch in batches for line in batch[0].to_pylist())
