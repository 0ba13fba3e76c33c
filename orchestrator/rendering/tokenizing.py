"""Turns the text of a conversation into examples, in which each prompt has the very tokens that it has in use."""

from array import array

from orchestrator.rendering.conversation import Transcript
from orchestrator.rendering.examples import Example, shared_tokens
from orchestrator.rendering.vocabulary import Vocabulary


def tokenize(transcript: Transcript, vocabulary: Vocabulary, trains_all: bool) -> list[Example]:
    """Tokenize a transcript. A turn continues the example before it if its prompt does, or else starts its own."""
    examples: list[Example] = []
    text = ""
    for _, prompt, answer in transcript.exchanges:
        if text and prompt.startswith(text):
            turn, can_continue = _tokenize_turn(
                prompt[len(text) :], answer, vocabulary, trains_all, after=examples.pop()
            )
        else:
            turn, can_continue = _tokenize_turn(prompt, answer, vocabulary, trains_all)
            if trains_all and examples:
                repeated = shared_tokens(examples[-1].ids, turn.ids)
                turn = Example(turn.ids, bytes(repeated) + turn.trained[repeated:])
        examples.append(turn)
        text = prompt + answer if can_continue else ""
    if transcript.remainder.strip():
        examples[-1], _ = _tokenize_turn(transcript.remainder, "", vocabulary, trains_all, after=examples[-1])
    return examples


def _tokenize_turn(
    prompt: str, answer: str, vocabulary: Vocabulary, trains_all: bool, after: Example | None = None
) -> tuple[Example, bool]:
    """Tokenize one turn. Returns the example, and whether a later prompt has the same tokens for the same text.

    It has not if the answer's first letters would join the prompt's last. The model has been given those already.
    """
    encode = vocabulary.encode
    decode = vocabulary.decode
    # Text is tokenized differently at the very start, so the end token that came before is put in front.
    lead = decode(after.ids[-1:]) if after else ""
    prompt_ids = encode(lead + prompt)
    ids = encode(lead + prompt + answer)
    start = shared_tokens(prompt_ids, ids)
    can_continue = True
    if start < len(prompt_ids):
        apart = prompt_ids + encode(answer)
        # A tokenizer that puts a space before every text can't take the answer by itself.
        if decode(apart) == decode(ids):
            ids = apart
            start = len(prompt_ids)
            can_continue = False
    trained = bytes([trains_all]) * start + b"\1" * (len(ids) - start)
    if after is None:
        return Example(array("i", ids), trained), can_continue
    return Example(array("i", [*after.ids, *ids[1:]]), after.trained + trained[1:]), can_continue
