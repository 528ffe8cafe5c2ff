"""Carry on a finished BPE from where its training stopped (Purason et al., arXiv 2512.03989).

The corpus is cut into the old tokens, and the commonest neighbouring pair is joined, again and
again. The new merges rank after all the old ones, so every new token can be reached, and every new
tokenization is an old one with some neighbours joined.
"""

import heapq
import itertools
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy

from companion.errors import CompanionError
from companion.tokenizer.export import SPACE
from companion.tokenizer.vocabulary import BYTE_PIECE, Vocabulary

# The parts of a new token: two tokens, or one character that SentencePiece spelt in bytes.
Parts = tuple[str, ...]
_LONGEST = 48  # symbols in a token; a line of one repeated character would double it without end


def learn(vocabulary: Vocabulary, texts: Sequence[str], count: int) -> list[Parts]:
    """The `count` tokens that shorten `texts` most, taken greedily, best first."""
    learned = list(itertools.islice(_Learner(vocabulary, texts).tokens(), count))
    if len(learned) < count:
        advice = f"Ask for at most {len(learned)}, or bring" if learned else "Bring"
        raise CompanionError(
            f"This corpus has only {len(learned):,} new tokens that occur twice or more, not "
            f"{count:,}. {advice} more text."
        )
    return learned


class _Learner:
    def __init__(self, vocabulary: Vocabulary, texts: Sequence[str]) -> None:
        self.byte_level = vocabulary.byte_level
        self.known = set(vocabulary.ids)
        counted = _count_words(vocabulary, texts)
        self.words = [_symbols(vocabulary, word) for word in counted]
        self.counts = list(counted.values())
        self.saving: Counter[Parts] = Counter()  # how many tokens each candidate would save
        self.homes: dict[Parts, set[int]] = defaultdict(set)
        for index in range(len(self.words)):
            self._tally(index, +1)

    def tokens(self) -> Iterator[Parts]:
        queue = [(-saving, len(parts), parts) for parts, saving in self.saving.items()]
        heapq.heapify(queue)
        while queue:
            negated, _, parts = heapq.heappop(queue)
            if -negated != self.saving[parts] or not self._allowed(parts):
                continue  # a changed count has its own, newer entry
            self.known.add("".join(parts))
            yield parts
            if len(parts) == 2:
                for changed in self._join(parts):
                    heapq.heappush(queue, (-self.saving[changed], len(changed), changed))

    def _allowed(self, parts: Parts) -> bool:
        token = "".join(parts)
        seen = self.saving[parts] // (len(token.encode()) - 1 if len(parts) == 1 else 1)
        if seen < 2 or token in self.known or len(token) > _LONGEST:
            return False
        if any(map(string.digits.__contains__, token)):
            return False  # numbers are the same in every language, and the model knows them as is
        if self.byte_level or len(parts) == 1:
            return True
        # With no pre-tokenizer, SentencePiece keeps letters and punctuation apart itself.
        kinds = {unicodedata.category(c)[0] for c in token.removeprefix(SPACE)}
        return self.known.issuperset(parts) and (kinds <= {"L", "M"} or kinds <= {"P", "S"})

    def _join(self, pair: Parts) -> set[Parts]:
        changed = set()
        for index in self.homes.pop(pair):
            joined: list[str] = []
            for symbol in self.words[index]:
                if joined and joined[-1] == pair[0] and symbol == pair[1]:
                    joined[-1] += symbol
                else:
                    joined.append(symbol)
            changed |= self._tally(index, -1)
            self.words[index] = joined
            changed |= self._tally(index, +1)
        return changed

    def _tally(self, index: int, sign: int) -> set[Parts]:
        word = self.words[index]
        gains: list[tuple[Parts, int]] = [(pair, 1) for pair in itertools.pairwise(word)]
        # A missing character saves at least as much as any pair that holds it, so it comes first.
        gains += [((s,), len(s.encode()) - 1) for s in word if s and s not in self.known]
        gains = [(parts, gain) for parts, gain in gains if all(parts)]
        for parts, gain in gains:
            self.saving[parts] += sign * gain * self.counts[index]
            self.homes[parts].add(index)
        return {parts for parts, _ in gains}


def _count_words(vocabulary: Vocabulary, texts: Sequence[str]) -> Counter[bytes]:
    """Runs of ids inside which a merge may happen, as the bytes of an int32 array."""
    starts_word = numpy.array([text.startswith(b" ") for text in vocabulary.texts])
    words: Counter[bytes] = Counter()
    for encoding in vocabulary.encodings(texts):
        ids = numpy.array(encoding.ids, numpy.int32)
        cuts = starts_word[ids] | (numpy.diff(numpy.array(encoding.word_ids), prepend=-1) != 0)
        offsets = [*(4 * numpy.flatnonzero(cuts)).tolist(), 4 * len(ids)]
        packed = ids.tobytes()
        words.update(packed[start:end] for start, end in itertools.pairwise(offsets))
    return words


def _symbols(vocabulary: Vocabulary, word: bytes) -> list[str]:
    """A word's tokens, with byte pieces turned back into characters. "" is never joined."""

    def is_byte(token_id: int) -> bool:
        return not vocabulary.byte_level and bool(BYTE_PIECE.fullmatch(vocabulary.pieces[token_id]))

    symbols: list[str] = []
    for in_bytes, ids in itertools.groupby(numpy.frombuffer(word, numpy.int32).tolist(), is_byte):
        if in_bytes:
            characters = b"".join(vocabulary.texts[i] for i in ids).decode()
            symbols += ["" if c.isascii() else c for c in characters]
        else:
            symbols += ["" if i in vocabulary.added else vocabulary.pieces[i] for i in ids]
    return symbols
