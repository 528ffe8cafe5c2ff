"""Who is speaking: roles for speakers' names, and the turns of speaker-tagged text."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from companion.corpus.names import Note, fold

_USERS = ("user", "human", "prompter")
_ASSISTANTS = ("assistant", "gpt", "bot", "ai", "model", "chatgpt", "chatbot", "bard", "bing")
_SYSTEMS = ("system", "developer")
_TOOLS = ("tool", "function", "function_response", "observation", "ipython", "environment")
_REQUESTS = ("instruction", "input", "context", "question")  # the headings of a prompt's template
_RESPONSES = ("response", "answer", "output")
_ROLES = {
    **dict.fromkeys((*_USERS, *_REQUESTS, "customer", "client", "usuário", "cliente"), "user"),
    **dict.fromkeys(
        (*_ASSISTANTS, *_RESPONSES, "agent", "assistente", "function_call"), "assistant"
    ),
    **dict.fromkeys(_SYSTEMS, "system"),
    **dict.fromkeys(_TOOLS, "tool"),
}

# `[speaker 1]:`, `<human>:`, `**User**:` or `### Human:`. These may even share a line.
_MARKED = r"(?:\[([^\[\]\n]{1,40})\]|<([^<>\n]{1,40})>|\*\*([\w ]{1,20})\*\*|### ([\w ]{1,20})):"
# `Ana:`, `Guest family:` or `Dr. Maria da Silva:`, but not `Here is the list:`.
_WORD = r"[\w.'’#()-]{1,20}"
_NAME = rf"(?=[\w#])({_WORD}(?: {_WORD})?|(?:{_WORD} ){{2,4}}(?![a-zß-ÿа-я]){_WORD})"
_TAGS = (
    re.compile(rf"^[ \t]*{_MARKED}", re.MULTILINE),
    re.compile(rf"^[ \t]*{_NAME} ?(?::(?=\s)|：)", re.MULTILINE),
    re.compile(_MARKED),
)


def roles(speakers: Sequence[str], note: Note) -> list[str]:
    """Each turn's role: system, user, assistant or tool."""
    found = [_ROLES.get(fold(speaker.partition("(")[0])) for speaker in speakers]
    if "assistant" not in found and "user" in found:
        # Task dialogues, such as the schema-guided ones, call the assistant "system".
        for place in range(found.index("user"), len(found)):
            if fold(speakers[place]) == "system":
                found[place] = "assistant"
    if unknown := list(dict.fromkeys(s for s, r in zip(speakers, found, strict=True) if not r)):
        # Only here does the order decide, because nothing else can. Nobody whom we do not know
        # becomes the assistant if there is one already.
        users = unknown if "assistant" in found else [] if "user" in found else unknown[:1]
        note(
            "speakers whose names are not roles were given the role that was missing, or user"
            if {"user", "assistant"}.intersection(found)
            else "no speaker's name is a role, so whoever speaks first was taken as the user"
        )
        if len(unknown) > 2:
            note("some dialogues have over two speakers. A line such as 'Date: ...' counts as one")
        found = [
            role or ("user" if speaker in users else "assistant")
            for speaker, role in zip(speakers, found, strict=True)
        ]
    return [role for role in found if role]


def tagged_turns(text: str) -> list[tuple[str, str]]:
    """The speaker and the text of each turn, or nothing if `text` has fewer than two tags."""
    tags = _tags(text)
    if not tags:
        return []
    ends = [*(tag.start() for tag in tags[1:]), len(text)]
    # The space after a tag is layout. The indentation of a turn's own lines is text.
    said = (text[tag.end() : end].lstrip(" \t") for tag, end in zip(tags, ends, strict=True))
    turns = [(_speaker(t), what.lstrip("\n").rstrip()) for t, what in zip(tags, said, strict=True)]
    opening = text[: tags[0].start()].strip()
    return [("system", opening), *turns] if opening else turns


def _tags(text: str) -> list[re.Match[str]]:
    styles = [list(style.finditer(text)) for style in _TAGS]
    # Where the tags are roles, a line such as "Note: ..." is part of a turn.
    for asks, answers in (_USERS, _ASSISTANTS), (_REQUESTS, _RESPONSES):
        for tags in styles:
            names = [fold(_speaker(tag)) for tag in tags]
            if set(names) & set(asks) and set(names) & set(answers):
                return [
                    *itertools.compress(
                        tags, (n in asks + answers + _SYSTEMS + _TOOLS for n in names)
                    )
                ]
    return next((tags for tags in styles if len(tags) > 1), [])


def _speaker(tag: re.Match[str]) -> str:
    return next(filter(None, tag.groups())).strip()


def transcripts(lines: Iterable[str]) -> Iterator[str]:
    """The dialogues of a text file: one to a line, or else set apart by blank lines."""
    for is_blank, group in itertools.groupby(lines, key=lambda line: not line.strip()):
        if not is_blank:
            block = list(group)
            yield from block if tagged_turns(block[0]) else ["\n".join(block)]
