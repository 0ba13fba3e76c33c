"""Text that does not go through the chat template: a document, or what has been through it already."""

from collections.abc import Sequence

from orchestrator.rendering.chat import ChatTemplate
from orchestrator.rendering.conversation import Exchange, Transcript
from orchestrator.rendering.vocabulary import Vocabulary


class RawText:
    """Gives such text one start and one end token, and finds the answers in it."""

    def __init__(self, chat: ChatTemplate, vocabulary: Vocabulary, ends: Sequence[str]) -> None:
        self._chat = chat
        self._vocabulary = vocabulary
        self._ends = tuple(ends)
        # Without a token of its own, what opens an answer could stand in any text.
        self._opening = chat.answer_opening if chat.has_marker(chat.answer_opening) else ""

    def is_templated(self, text: str, answer: str = "") -> bool:
        """Whether it is a conversation in this template, and no text that merely quotes one."""
        if not self._opening or self._opening.rstrip() not in text + answer:
            return False
        endings = (self._opening.rstrip(), self._chat.prompt_ending.rstrip(), *self._ends)
        bare = text.removeprefix(self._vocabulary.start).lstrip()
        return text.rstrip().endswith(endings) or bare.startswith(self._chat.beginnings)

    def with_start_token(self, text: str) -> str:
        """Put the start token before the text, unless it is there."""
        return self._vocabulary.start + text.removeprefix(self._vocabulary.start)

    def with_end_token(self, text: str, end: str) -> str:
        """Put `end` after the text, unless an end token is there."""
        return text.rstrip() if text.rstrip().endswith(self._ends) else text + end

    def exchange(self, prompt: str, answer: str) -> Transcript:
        """Make the transcript of a prompt and its answer."""
        if not self.is_templated(prompt, answer):
            return Transcript(
                [Exchange(0, self.with_start_token(prompt), self.with_end_token(answer, self._vocabulary.eos))]
            )
        # What opens the answer belongs to the prompt, on whichever side it was written.
        whole = prompt + answer
        start = whole.find(self._opening, max(len(prompt) - len(self._opening), 0))
        if 0 <= start <= len(prompt):
            boundary = start + len(self._opening)
            prompt, answer = whole[:boundary], whole[boundary:]
        return Transcript([Exchange(0, self.with_start_token(prompt), self.with_end_token(answer, self._chat.end))])

    def conversation(self, text: str) -> Transcript:
        """Split a templated conversation at its answers. There are no exchanges if the text only asks."""
        text = self.with_start_token(text)
        exchanges: list[Exchange] = []
        done = 0
        while self._opening in text[done:]:
            start = text.index(self._opening, done) + len(self._opening)
            if not text[start:].strip() or text[start - len(self._opening) :] == self._chat.prompt_ending:
                break
            end = self._end_of_answer(text, start)
            if end is None:
                return Transcript([*exchanges, Exchange(len(exchanges), text[:start], text[start:] + self._chat.end)])
            exchanges.append(Exchange(len(exchanges), text[:start], text[start:end]))
            done = end
        return Transcript(exchanges, text[done:])

    def _end_of_answer(self, text: str, start: int) -> int | None:
        """Find where an answer ends. Some templates close an earlier one with a token that is no stop token."""
        ends = [text.index(end, start) + len(end) for end in self._ends if end in text[start:]]
        between = self._chat.next_question
        if between and between in text[start:]:
            closers = [between.index(token) + len(token) for token in self._vocabulary.added if token in between]
            ends.append(text.index(between, start) + min(closers, default=0))
        return min(ends, default=None)
