"""What the cases of a report add up to."""

from collections import Counter

from ..catalogue.stack import PROFILES
from ..support.text import counted
from .schema import FAILURES, OUTCOMES, Report, Verdict


def summed_up(report: Report) -> Report:
    """With the counts and the verdict that follow from the rest of it."""
    found = Counter(case.outcome for case in report.cases)
    counts = {outcome: found[outcome] for outcome in OUTCOMES}
    executed = report.stack is not None and found.total() > counts["not run"] + counts["skipped"]
    hardware_ran = executed and report.target == "hardware"

    failures = [f"{counted(counts[each], 'case')} {each}" for each in FAILURES if counts[each]]
    profile = report.verdict.profile
    if profile not in PROFILES:
        failures.append(f"there is no profile {profile}")
    elif report.stack and (missing := PROFILES[profile].difference(report.stack.features)):
        failures.append(f"the profile {profile} needs {', '.join(sorted(missing))}")

    gaps = [problem for run in report.runs for problem in run.problems]
    gaps += ["a run did not finish"] * (not all(run.finished for run in report.runs))
    gaps += [f"{counted(counts['not run'], 'case')} did not run"] * (counts["not run"] > 0)
    gaps += ["nothing was executed"] * (not executed)

    unexcused = Counter(case.outcome for case in report.cases if not case.excused)
    caveats = ["no hardware ran"] * (not hardware_ran) + [caveat for run in report.runs for caveat in run.caveats]
    if unexcused["skipped"]:
        caveats.append(f"{counted(unexcused['skipped'], 'skip')} for another reason than an absent feature")
    if unexcused["known defect"]:
        caveats.append(f"{counted(unexcused['known defect'], 'failure')} waived by the user's expectations")

    verdict = Verdict(
        word="failed" if failures else "incomplete" if gaps else "passed" if caveats else "conformant",
        profile=profile,
        hardware_ran=hardware_ran,
        complete=not gaps,
        reasons=list(dict.fromkeys([*failures, *gaps, *caveats])),
    )
    return report.model_copy(update={"counts": counts, "verdict": verdict})


def is_a_pass(report: Report) -> bool:
    return report.verdict.word in ("conformant", "passed")


def headline(report: Report) -> str:
    verdict, defects = report.verdict, report.counts.get("known defect", 0)
    word = verdict.word + " and incomplete" * (verdict.word == "failed" and not verdict.complete)
    known = f", with known defects in {counted(defects, 'case')}" * (defects > 0)
    where = "ran on hardware" if verdict.hardware_ran else "no hardware ran"
    return f"{word} (profile {verdict.profile}, target {report.target}, {where}){known}"
