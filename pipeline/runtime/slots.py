"""Workers that share a state folder each lock a numbered slot in it.

A slot holds local state and a lasting identity. A restart that takes the same slot has the same transactional
id and group membership, so it fences its own past at once and waits for no timeout.
"""

import fcntl
import logging
import os
import secrets
import socket
from contextlib import suppress
from hashlib import blake2b
from itertools import count
from pathlib import Path
from typing import BinaryIO

from pipeline.errors import PipelineError, SettingsError

_log = logging.getLogger(__name__)


def slots_in(folder: Path) -> list[Path]:
    return sorted(identity.parent for identity in folder.glob("slot-*/identity"))


def _lock(slot: Path) -> BinaryIO | None:
    """Returns None if another worker has it."""
    slot.mkdir(parents=True, exist_ok=True)
    identity = (slot / "identity").open("a+b", buffering=0)
    try:
        fcntl.flock(identity, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        identity.close()
        return None
    return identity


def _seed_in(identity: BinaryIO, if_empty: bytes) -> bytes:
    identity.seek(0)
    if not (seed := identity.read()):
        identity.write(seed := if_empty)
    return seed


class Slot:
    def __init__(self, folder: Path) -> None:
        try:
            for number in count():
                self.number, self.path = number, folder.absolute() / f"slot-{number}"
                if identity := _lock(self.path):
                    self._identity = identity
                    break
            self._seed = _seed_in(self._identity, secrets.token_hex(16).encode())
        except OSError as error:
            raise SettingsError(
                f"Cannot use the state folder {folder}: {error.strerror}. Mend that, or set --state-dir."
            ) from None
        # A folder that is copied, or baked into an image, must not give two live workers one identity.
        place = f"{socket.gethostname()}:{self.path}".encode(errors="replace")
        self.id = blake2b(self._seed + place, digest_size=8).hexdigest()

    def keep(self) -> None:
        """Lock the slot again if it has been deleted. Raises PipelineError if another worker came first."""
        with suppress(OSError):  # a disk's trouble is reported by those that write to it
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self._identity.fileno()), (self.path / "identity").stat()):
                    return
            if not (identity := _lock(self.path)):
                raise PipelineError(
                    f"{self.path} was deleted while this worker ran, and another worker now uses it. Nothing "
                    "is lost. Start this worker again, and it will take a free slot."
                )
            self._identity.close()
            self._identity = identity
            _log.warning("%s was deleted while this worker ran. It has been made again.", self.path)
            _seed_in(identity, self._seed)

    def release(self) -> None:
        self._identity.close()
