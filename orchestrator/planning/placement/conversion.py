"""How long `output.gguf` holds a machine after its last step."""

from orchestrator.catalog.offer import Offer
from orchestrator.job.gguf import WRITTEN_BY_CONVERTER, gguf_bytes
from orchestrator.job.spec import Job
from orchestrator.model.shape import Shape

# Seconds of one core, rounded up from "GGUF files" in docs/design/measured.md.
STARTS_S = 30
BUILD_S = 470
MERGE_S_PER_BILLION = 15
CONVERT_S_PER_BILLION = 25
QUANTIZE_S_PER_BILLION = 100
# Assumed.
FETCH_S = 30
UNKNOWN_CORES = 4
UPLOAD_BYTES_PER_S = 100e6


def conversion_seconds(job: Job, shape: Shape, offer: Offer) -> float:
    """Predict the time to fetch llama.cpp, to merge, convert and quantize, and to store the file."""
    quantization = job.output.gguf
    if quantization is None:
        return 0
    billions = shape.parameters / 1e9
    seconds = STARTS_S + billions * (CONVERT_S_PER_BILLION + MERGE_S_PER_BILLION * job.merges)
    if offer.rented:
        seconds += FETCH_S + gguf_bytes(shape.parameters, quantization) / UPLOAD_BYTES_PER_S
    if quantization not in WRITTEN_BY_CONVERTER:
        # A provider counts threads, of which a core has two.
        cores = max(offer.vcpus // 2, 1) if offer.vcpus else UNKNOWN_CORES
        seconds += (BUILD_S * offer.rented + billions * QUANTIZE_S_PER_BILLION) / cores
    return seconds
