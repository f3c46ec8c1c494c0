"""Removes a request's temporary files, also after `hf-freeze run` was killed.

Run as a script, it reads paths from its standard input, which closes when `hf-freeze run` ends in any way. A signal
handler could not do that: it waits while a script hangs in a collective, and SIGKILL has none.
"""

import json
import os
import shutil
import sys
from contextlib import suppress


def remove(paths: list[str]) -> None:
    """Delete these files and folders, the last first. A folder that holds anything else stays."""
    for path in reversed(paths):
        with suppress(OSError):
            if os.path.isdir(path):
                shutil.rmtree(os.path.join(path, "__pycache__"), ignore_errors=True)
                os.rmdir(path)
            else:
                os.unlink(path)


if __name__ == "__main__":
    remove([json.loads(line) for line in sys.stdin])
