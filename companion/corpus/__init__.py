"""The one reader: files, folders, hub data sets and iterables in; text or conversations out.

Everything streams. `sources` and `files` decide what a source is. `formats` turns a file into rows,
with `decoding`, `tables`, `workbooks`, `headers` and `records`. `columns` finds the text in a row,
and `layouts`, with `turns` and `speakers`, finds its conversation.
"""

from companion.corpus.conversations import Conversation, Message
from companion.corpus.names import Row, find_column
from companion.corpus.sources import Corpus, Source

__all__ = ["Conversation", "Corpus", "Message", "Row", "Source", "find_column"]
