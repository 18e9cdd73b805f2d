"""The memory in which the shim keeps launches until its next call, and the journal that goes with them.

The server maps it too, so that launches which CANN has accepted are not lost with their process.
"""

import itertools
import mmap
import threading
from collections.abc import Callable

from ..device.address_space import sparse_file

AREA_BYTES = 4 << 30
"""The room for the journal, and that for the launches. Only pages that are written take memory."""
_JOURNAL_USED, _LAUNCHES_USED, _PERMIT, _A_STREAM_IS_FULL = range(4)
_HEAD_BYTES = 32
"""The spool begins with those four words. shim.c has the same layout."""


class Spool:
    def __init__(self) -> None:
        self._file = sparse_file(_HEAD_BYTES + 2 * AREA_BYTES)
        self._bytes = mmap.mmap(self._file.fileno(), 0)
        self._head = memoryview(self._bytes)[:_HEAD_BYTES].cast("Q")
        self._lock = threading.Lock()
        self._journal_taken = self._launches_taken = 0
        self._permits = itertools.count(1)

    def fileno(self) -> int:
        return self._file.fileno()

    def take(self, queue: Callable[[bytes, bytes], bool], rewinds: bool) -> None:
        """Give `queue` what is new of the journal and of the launches. It tells whether a stream is now full.

        The client may be adding more meanwhile, unless the spool `rewinds`. Another thread that wants the spool waits,
        so that all of the launches are queued by the time that it goes on.
        """
        with self._lock:
            if self._bytes.closed:
                raise EOFError
            # The journal of a launch is written before the launch, and so must be looked at after it.
            launches_used, journal_used = self._head[_LAUNCHES_USED], self._head[_JOURNAL_USED]
            journal = self._bytes[_HEAD_BYTES + self._journal_taken : _HEAD_BYTES + journal_used]
            launches_at = _HEAD_BYTES + AREA_BYTES
            launches = self._bytes[launches_at + self._launches_taken : launches_at + launches_used]
            if rewinds:
                self._head[_LAUNCHES_USED] = self._head[_JOURNAL_USED] = launches_used = journal_used = 0
            self._launches_taken, self._journal_taken = launches_used, journal_used
            if (journal or launches) and queue(journal, launches):
                self._head[_A_STREAM_IS_FULL] = 1

    def renew_permit(self, may_post: Callable[[], bool], starts_afresh: bool) -> None:
        """Tell the shim whether it may post calls. Under a new permit it forgets which streams have been accepted."""
        with self._lock:
            if self._bytes.closed:
                return
            if not may_post():
                self._head[_PERMIT] = 0
            elif starts_afresh or not self._head[_PERMIT]:
                self._head[_PERMIT] = next(self._permits)

    def close(self) -> None:
        with self._lock:
            self._head.release()
            self._bytes.close()
            self._file.close()
