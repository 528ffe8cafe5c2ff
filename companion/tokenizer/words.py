"""Cut a stream of text into words exactly where sentencepiece does, at the speed of arrays.

To sentencepiece, each line starts with one extra space, and a word is a run of spaces with
whatever follows up to the next space. A plain split at spaces gives the same words once two bytes
trade places: a line end becomes a space, and each space after a word's first becomes a line end.

Most words fit in eight bytes, and nearly all in sixteen. Those are read as one or two integers,
because sorting integers counts them faster than hashing strings does. Longer words stay strings.
"""

from collections.abc import Iterable, Iterator

import numpy
import pyarrow
import pyarrow.compute

from companion.arrays import array, strings

Split = tuple[numpy.ndarray, numpy.ndarray, pyarrow.Array]  # short, medium and long words

BLOCK = 2**19  # bytes; small enough for the processor's cache
LONGEST_WORD = 2**13  # bytes; a longer run with no space is cut as if a line ended there
_SPACE, _LINE_END = b" \n"
KEY = numpy.dtype("<u8")
EIGHT_SPACES = numpy.frombuffer(b" " * 8, KEY)[0]
_FIRST_BYTES = numpy.array([256**length - 1 for length in range(9)], KEY)  # a mask for each length

# A counted word, without its padding, and with its leading spaces as sentencepiece spells them.
# Doing this costs more than counting does, so it is left until a word's occurrences are summed.
SPELLING_SQL = "'▁' || replace(replace(word, ' ', ''), chr(10), '▁')"


def blocks(chunks: Iterable[bytes]) -> Iterator[bytearray]:
    """The same text in blocks that no word reaches across."""
    buffer = bytearray()
    for chunk in chunks:
        for start in range(0, len(chunk), BLOCK):
            buffer += memoryview(chunk)[start : start + BLOCK]
            while len(buffer) > BLOCK:
                end = _last_boundary(buffer)
                yield buffer[:end]
                # The start of a block counts as a word's first space, so one is dropped here.
                del buffer[: end + (buffer[end] in b" \n")]
    if buffer:
        yield buffer


def split(block: bytearray) -> Split:
    """One integer for a short word, two for a medium one, and a string with its closing space."""
    text = block + b"\n".ljust(8, b"\0")  # so that eight bytes can be read at any word's start
    data = numpy.frombuffer(text, numpy.uint8)
    is_space, is_line_end = data == _SPACE, data == _LINE_END
    is_gap = is_space | is_line_end
    further_space = is_space & numpy.concatenate([[True], is_gap[:-1]])
    ends = numpy.flatnonzero(is_gap ^ further_space)
    data ^= (is_line_end | further_space).view(numpy.uint8) * (_SPACE ^ _LINE_END)

    offsets = numpy.concatenate([[0], ends + 1])
    starts = offsets[:-1]
    lengths = ends - starts
    is_short, is_long = lengths <= 8, lengths > 16
    medium = numpy.flatnonzero(~(is_short | is_long))
    # An empty word is a lone space if a space opened it. Otherwise it is a blank line.
    empty = numpy.flatnonzero(lengths == 0)
    is_short[empty] = is_space[starts[empty] - 1]
    short = numpy.flatnonzero(is_short)
    keys = _packed(text, starts.take(short), lengths.take(short), 1).ravel()
    pairs = _packed(text, starts.take(medium), lengths.take(medium), 2)

    for word in numpy.flatnonzero(lengths > LONGEST_WORD)[::-1]:
        cuts = [starts[word]]
        while ends[word] - cuts[-1] > LONGEST_WORD:
            cuts.append(_character_start(text, cuts[-1] + LONGEST_WORD))
        offsets = numpy.insert(offsets, word + 1, cuts[1:])
        is_long = numpy.insert(is_long, word, [True] * (len(cuts) - 1))
    wanted = array(pyarrow.bool_(), len(is_long), numpy.packbits(is_long, bitorder="little"))
    pool = pyarrow.system_memory_pool()  # Arrow's own pool would keep the memory after counting
    return keys, pairs, pyarrow.compute.filter(strings(offsets, data), wanted, memory_pool=pool)


def _packed(
    text: bytearray, starts: numpy.ndarray, lengths: numpy.ndarray, width: int
) -> numpy.ndarray:
    """A row of `width` integers for each word, which must fill all but the last of them."""
    size = width * KEY.itemsize
    bytes_at = numpy.ndarray(max(0, len(text) - size + 1), f"V{size}", text, strides=(1,))
    keys = bytes_at[starts].view(KEY).reshape(-1, width)
    # No word holds a space now, so spaces can pad it. The XOR makes that padding all zero bits.
    keys ^= EIGHT_SPACES
    keys[:, -1] &= _FIRST_BYTES.take(lengths - (size - KEY.itemsize))
    return keys


def _last_boundary(buffer: bytearray) -> int:
    """The last line end in the first block, or failing that, the last place where a word starts."""
    if (end := buffer.rfind(b"\n", 0, BLOCK + 1)) >= 0:
        return end
    end = len(buffer[: buffer.rfind(b" ", 0, BLOCK) + 1].rstrip(b" "))
    return end or _character_start(buffer, BLOCK)


def _character_start(text: bytearray, at: int) -> int:
    while text[at] & 0xC0 == 0x80:
        at -= 1
    return at
