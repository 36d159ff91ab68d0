"""Model files: written without risk to the last one, and opened without running their code."""

from sb3_signrl.saving.attributes import custom_objects, plain, read_statistics
from sb3_signrl.saving.files import FORMAT, SEARCH_FILE, check_format, read_model, with_zip_suffix, write_atomically

__all__ = [
    "FORMAT",
    "SEARCH_FILE",
    "check_format",
    "custom_objects",
    "plain",
    "read_model",
    "read_statistics",
    "with_zip_suffix",
    "write_atomically",
]
