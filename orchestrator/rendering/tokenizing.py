"""Turns the text of a conversation into examples, in which each prompt has the very tokens that it has in use."""

from array import array

from orchestrator.rendering.conversation import Transcript
from orchestrator.rendering.examples import Example, shared_tokens
from orchestrator.rendering.vocabulary import Vocabulary


def tokenize(transcript: Transcript, vocabulary: Vocabulary, trains_all: bool) -> list[Example]:
    """A turn goes on from the one before if its prompt does. Otherwise it starts an example of its own."""
    examples: list[Example] = []
    text = ""
    for _, prompt, answer in transcript.exchanges:
        if text and prompt.startswith(text):
            turn, is_usual = _tokenize_turn(prompt[len(text) :], answer, vocabulary, trains_all, after=examples.pop())
        else:
            turn, is_usual = _tokenize_turn(prompt, answer, vocabulary, trains_all)
            if trains_all and examples:
                repeated = shared_tokens(examples[-1].ids, turn.ids)
                turn = Example(turn.ids, bytes(repeated) + turn.trained[repeated:])
        examples.append(turn)
        text = prompt + answer if is_usual else ""
    if transcript.remainder.strip():
        examples[-1], _ = _tokenize_turn(transcript.remainder, "", vocabulary, trains_all, after=examples[-1])
    return examples


def _tokenize_turn(
    prompt: str, answer: str, vocabulary: Vocabulary, trains_all: bool, after: Example | None = None
) -> tuple[Example, bool]:
    """The example, and whether its tokens are those that a later prompt will have for the same text.

    They are not if the answer's first letters would join the prompt's last. The model has been given those already.
    """
    encode, decode = vocabulary.encode, vocabulary.decode
    # Text is tokenized differently at the very start, so the end token that came before is put in front.
    lead = decode(after.ids[-1:]) if after else ""
    asked, ids = encode(lead + prompt), encode(lead + prompt + answer)
    start, is_usual = shared_tokens(asked, ids), True
    if start < len(asked):
        apart = asked + encode(answer)
        # A tokenizer that puts a space before every text can't take the answer by itself.
        if decode(apart) == decode(ids):
            ids, start, is_usual = apart, len(asked), False
    trained = bytes([trains_all]) * start + b"\1" * (len(ids) - start)
    if after is None:
        return Example(array("i", ids), trained), is_usual
    return Example(array("i", [*after.ids, *ids[1:]]), after.trained + trained[1:]), is_usual
