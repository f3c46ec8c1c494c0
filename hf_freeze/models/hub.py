"""Readable errors for downloads from the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..findings import FreezeError
from ..text import cause


@contextmanager
def explaining_hub_errors(repository: str) -> Iterator[None]:
    """Turn any failure of a download in this block into a FreezeError that says what to do."""
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise FreezeError(f"{repository} is not a local path, nor a Hub id. Check the spelling.") from error
    except errors.GatedRepoError as error:
        fix = "Accept its terms on the Hub and run `hf auth login`, or give a local folder."
        raise FreezeError(f"{repository} is gated. {fix}") from error
    except Exception as error:
        raise FreezeError(
            f"{repository} is not a local path, and could not be had from the Hub ({cause(error)}). "
            "Check the spelling and the connection; a private model needs `hf auth login`."
        ) from error
