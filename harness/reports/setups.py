"""What a report was run on, and how two differ in that."""

from .schema import Node, Report


def differences_between(first: Report, second: Report) -> list[str]:
    ones, others = _setup_of(first), _setup_of(second)
    return [f"{name} {one} -> {others[name]}" for name, one in ones.items() if others.get(name, one) != one]


def _setup_of(report: Report) -> dict[str, str]:
    setup = {"suite": report.suite.content_hash, "target": report.target, "profile": report.verdict.profile}
    for run in report.runs:
        setup |= {name: "unset" if value is None else repr(value) for name, value in run.settings.items()}
    if report.stack:
        nodes = [node for run in report.runs for node in run.nodes]
        setup |= {name: " and ".join(sorted({str(getattr(n, name)) for n in nodes})) for name in Node.model_fields}
        setup["nodes"] = " and ".join(sorted({str(len(run.nodes)) for run in report.runs}))
        setup |= {"dialect": report.stack.dialect, "features": f"({', '.join(report.stack.features)})"}
    return setup
