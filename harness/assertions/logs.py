"""Assertions on log lines. Each failure shows the lines that were seen."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

GRAPH_LOGGER = "torch_npu.npugraph.__cudagraphs"
_SHOWN_LINES, _SHOWN_COLUMNS = 60, 300
# A value ends at a comma or a space, except inside brackets, which may nest once: pool=((0, 1),).
_FIELD = re.compile(r"(\w+)=((?:[(\[](?:[^()\[\]]|[(\[][^()\[\]]*[)\]])*[)\]]|[^,\s])*)")


@dataclass(frozen=True)
class Log:
    """The lines of one logger, or one output stream, of one rank. Fragments are plain text."""

    source: str
    lines: Sequence[str]
    gap: str | None = None
    """Why lines may be missing. Then nothing can be said about absence or counts."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.lines)

    def matching(self, fragment: str) -> list[str]:
        return [line for line in self.lines if fragment in line]

    def count(self, fragment: str) -> int:
        self._expect(self.gap is None, f"cannot count {fragment!r}")
        return len(self.matching(fragment))

    def fields(self, fragment: str) -> list[dict[str, str]]:
        """Return the `name=value` pairs of each matching line. There must be such a line."""
        self.assert_present(fragment)
        return [dict(_FIELD.findall(line)) for line in self.matching(fragment)]

    def assert_present(self, fragment: str) -> None:
        self._expect(bool(self.matching(fragment)), f"no line has {fragment!r}")

    def assert_absent(self, fragment: str) -> None:
        self._expect(not self.matching(fragment), f"a line has {fragment!r}")
        self._expect(self.gap is None, f"cannot tell that {fragment!r} is absent")

    def assert_count(self, fragment: str, expected: int) -> None:
        found = self.count(fragment)
        self._expect(found == expected, f"{found} lines have {fragment!r}, not {expected}")

    def assert_order(self, *fragments: str) -> None:
        """There are lines with these fragments in this order, with any others between them."""
        rest = iter(self.lines)
        for position, fragment in enumerate(fragments):
            after = f" after {' then '.join(map(repr, fragments[:position]))}" if position else ""
            self._expect(any(fragment in line for line in rest), f"no line has {fragment!r}{after}")

    def assert_fields(self, fragment: str, /, **expected: object) -> None:
        """Some matching line has all of these fields, compared as text."""
        wanted = {name: str(value) for name, value in expected.items()}
        found = any(wanted.items() <= fields.items() for fields in self.fields(fragment))
        self._expect(found, f"no line with {fragment!r} has the fields {wanted}")

    def __str__(self) -> str:
        shown = [f"  | {line[:_SHOWN_COLUMNS]}" for line in self.lines[-_SHOWN_LINES:]]
        which = f", of which the last {len(shown)} are" if len(shown) < len(self.lines) else ""
        return "\n".join([f"{self.source} has {len(self.lines)} lines{which}{':' if shown else ''}", *shown])

    def _expect(self, condition: bool, complaint: str) -> None:
        __tracebackhide__ = True
        if not condition:
            raise AssertionError(f"{complaint}{f': {self.gap}' if self.gap else ''}\n{self}")
