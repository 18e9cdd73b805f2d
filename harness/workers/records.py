"""In a worker: collecting each rank's Python log records, whoever turned their logger on."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

from .messages import Record, Records

MAX_RECORDS = 100_000
_MAX_MESSAGE_CHARACTERS = 10_000


class RecordCollector:
    """A handler would miss loggers that do not propagate, as torch's do not. The record factory sees all."""

    def __init__(self) -> None:
        self._by_thread: dict[int, Records] = {}
        self._make_record = logging.getLogRecordFactory()
        logging.setLogRecordFactory(self._see)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[Records]:
        records = self._by_thread[threading.get_ident()] = Records()
        try:
            yield records
        finally:
            del self._by_thread[threading.get_ident()]
            for logger in (logging.root, *logging.root.manager.loggerDict.copy().values()):
                if isinstance(logger, logging.Logger):
                    level = max(logger.getEffectiveLevel(), logging.root.manager.disable + 1)
                    records.levels[logger.name] = logging.CRITICAL + 1 if logger.disabled else level

    def _see(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self._make_record(*args, **kwargs)
        try:
            message = record.getMessage()
        except Exception:
            message = str(record.msg)  # logging will report the bad format itself.
        own = self._by_thread.get(threading.get_ident())
        # A helper thread's record goes to every rank of the process, which is one, except on the reference.
        for records in [own] if own else list(self._by_thread.values()):
            if len(records.kept) < MAX_RECORDS:
                records.kept.append(Record(record.name, record.levelno, message[:_MAX_MESSAGE_CHARACTERS]))
            if len(records.kept) == MAX_RECORDS or len(message) > _MAX_MESSAGE_CHARACTERS:
                records.cut.add(record.name)
        return record
