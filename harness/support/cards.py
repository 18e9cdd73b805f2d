"""Which cards a process may use."""

VISIBLE_VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"


def visible_cards(setting: str | None, installed: int | None = None) -> list[int]:
    """The cards that a value of the variable leaves visible: those before the first entry that is of no use."""
    if setting is None:
        return list(range(installed or 0))
    cards: list[int] = []
    for entry in setting.split(","):
        usable = entry.isascii() and entry.isdigit() and (installed is None or int(entry) < installed)
        if not usable or int(entry) in cards:
            break
        cards.append(int(entry))
    return cards
