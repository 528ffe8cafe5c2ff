"""The one reader: files, folders, hub data sets and iterables in; rows or text out.

Everything streams. `sources` decides what a source is, `formats` parses a file (with `tables` and
`records`), `decoding` turns its bytes into text, and `columns` finds columns by name.
"""

from companion.corpus.columns import Row, find_column
from companion.corpus.sources import Corpus, Source

__all__ = ["Corpus", "Row", "Source", "find_column"]
