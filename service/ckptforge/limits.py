"""Caps on what an input may claim. Each is well above what real models need; past one comes `limit_exceeded`."""

from ckptforge.errors import ConversionError

HEADER_BYTES = 100 * 2**20  # a safetensors header or a zip directory
PICKLE_BYTES = 256 * 2**20
PICKLE_OBJECTS = 20_000_000  # instructions
DCP_METADATA_BYTES = 2 * 2**30  # about 200 for each chunk
DCP_PICKLE_OBJECTS = 80_000_000  # instructions outside the records of chunks
DCP_CHUNKS = 8_000_000  # of the tensors that are read
CORNERS = 2**22  # of all the parts of one tensor
JSON_BYTES = 256 * 2**20  # a side file or index that has to be parsed
NESTING = 64
DIMENSIONS = 16
NAME_LENGTH = 2_000
SHARDS = 100_000
TENSORS = 500_000
POSITIONS = 2**24  # rows of one position table
RECIPE_BYTES = 2**20
RECIPE_VALUES = 100_000
STEPS = 100
BATCH_JOBS = 1_000
PATTERN_LENGTH = 2_000
PATTERN_REPEATS = 100_000  # the product of a pattern's counted repeats, which are expanded when it is compiled
PATTERN_SECONDS = 5.0  # for one pattern over all names
OUTPUT_BYTES = 16 * 2**40
OUTPUT_FILES = 10_000
LAYERS = 10_000  # in one stack of a config's model
LABELS = 2**22
DESCRIPTION_SECONDS = 60  # of CPU time, for transformers to answer one question about a config
DESCRIPTION_BYTES = 2**30
WHOLE_TENSOR_BYTES = 64 * 2**30  # memory for one piece that cannot be streamed


def require_within(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise ConversionError("limit_exceeded", f"{what} is {amount:,}, over the limit of {limit:,}.")
