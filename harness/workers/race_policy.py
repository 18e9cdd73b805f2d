"""Whether a body runs under the race checker, and what a race then does to it."""

from dataclasses import dataclass, replace

from npu_cts.reference.device.findings import Finding

from ..catalogue.known_races import is_on_generator_state


@dataclass(frozen=True)
class RacePolicy:
    looks: bool = False
    reports: bool = False
    """Races go into the results, and fail nothing."""
    excuses_known: bool = False

    def for_call(self, races: str | None, has_device_model: bool) -> "RacePolicy":
        if races not in (None, "fail", "report"):
            raise ValueError(f"races must be 'fail' or 'report', not {races!r}")
        return replace(self, looks=self.looks or races is not None, reports=races == "report" and has_device_model)

    def excuses(self, race: Finding) -> bool:
        return self.excuses_known and is_on_generator_state(race)

    def fails_on(self, finding: Finding) -> bool:
        return finding.kind != "race" or not (self.reports or self.excuses(finding))


FOR_OUR_BODIES = RacePolicy(looks=True, excuses_known=True)
