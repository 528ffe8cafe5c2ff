"""One model of a conversation, whatever layout it came in: messages with roles."""

from dataclasses import dataclass
from typing import NamedTuple


class Message(NamedTuple):
    role: str  # system, user, assistant or tool
    text: str
    speaker: str  # as the data names them
    calls_a_tool: bool = False


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    prompt_length: int = 0  # how many messages the layout sets apart as the prompt, if it does

    @property
    def text(self) -> str:
        return "\n".join(message.text for message in self.messages if message.text)

    def exchange(self) -> tuple[list[Message], list[Message]] | None:
        """The user's first request with all that leads to its answer, and then that answer."""
        said = [message for message in self.messages if message.text.strip()]
        asked = next((i for i, message in enumerate(said) if message.role == "user"), len(said))
        prompt = sum(bool(message.text.strip()) for message in self.messages[: self.prompt_length])
        replies = [i for i in range(max(asked, prompt), len(said)) if said[i].role == "assistant"]
        if not replies:
            return None
        reply = next((i for i in replies if not said[i].calls_a_tool), replies[0])
        # A greeting from the assistant is no part of the request, unless the layout says so.
        before = [
            m for i, m in enumerate(said[:reply]) if prompt or i >= asked or m.role == "system"
        ]
        # All of a completion is the answer. In a longer chat, the first reply is.
        return before, [said[i] for i in replies if i == reply or (prompt and i > reply)]
