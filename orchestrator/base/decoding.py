"""Text from a file's bytes. A byte-order mark names the encoding; without one it is UTF-8, or what the caller says."""

import codecs
import io
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

import webencodings

from orchestrator.base.errors import BadInput, Mistake

CHUNK_BYTES = 2**22
SAVE_AS_UTF8 = "save the file as UTF-8"


def decode(raw: bytes, file: str) -> str:
    """Decode `raw` into text with `\\n` line ends and no byte-order mark."""
    return "".join(text_chunks(io.BytesIO(raw), file))


def text_chunks(stream: BinaryIO, file: str, encoding: str = "utf-8", fix: str = SAVE_AS_UTF8) -> Iterator[str]:
    """Decode a stream chunk by chunk, as `decode` does. `fix` is the advice for a file in another encoding."""
    decoder = webencodings.IncrementalDecoder(webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for raw in chain(iter(partial(stream.read, CHUNK_BYTES), b""), [b""]):
        try:
            text = newlines.decode(decoder.decode(raw, final=not raw), final=not raw)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            problem = f"the file is not in the encoding {decoder.encoding.name}: it has the byte "
            raise BadInput(Mistake(f"{problem}{error.object[error.start]:#04x}", fix, file, line)) from None
        except UnicodeError as error:
            raise BadInput(Mistake(f"the file is not in the encoding {encoding}: {error}", fix, file, line)) from None
        if "\0" in text:
            problem = "the file has zero bytes, as has the encoding UTF-32, or UTF-16 without its mark (utf-16-le)"
            raise BadInput(Mistake(problem, fix, file, 1))
        if text:
            line += text.count("\n")
            yield text
