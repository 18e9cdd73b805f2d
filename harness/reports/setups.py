"""What a report was run on, and how two differ in that."""

from .schema import Node, Report


def differences_between(first: Report, second: Report) -> list[str]:
    ones, others = _setup_of(first), _setup_of(second)
    return [f"{name} {one} -> {others[name]}" for name, one in ones.items() if others.get(name, one) != one]


def provenance_of(report: Report) -> list[str]:
    """Return lines that say when, and on what, each run was made."""
    lines = []
    if build := report.build:
        lines.append(f"build: torch_npu {build.version}, distribution {build.distribution}, git {build.git_version}")
        lines.append(f"its files: {build.files_hash}")
    for run in report.runs:
        shard = f" shard {run.shard.group} of {run.shard.splits}" if run.shard else ""
        manner = ", as a rehearsal" if run.rehearsal else ""
        lines.append(f"ran{shard} at {run.started}, for {run.seconds:.0f} s, on the {report.target} target{manner}")
        lines += [
            f"  {node.chip}, cards {node.cards}, driver {node.driver}, firmware {node.firmware}, CANN {node.cann}, "
            f"torch {node.torch}, torch_npu {node.torch_npu}, Python {node.python} on {node.architecture}"
            for node in run.nodes
        ]
    return lines


def _setup_of(report: Report) -> dict[str, str]:
    setup = {"suite": report.suite.content_hash, "target": report.target, "profile": report.verdict.profile}
    for run in report.runs:
        setup["rehearsal"] = "yes" if run.rehearsal else "no"
        setup |= {name: "unset" if value is None else repr(value) for name, value in run.settings.items()}
    if report.build:
        setup |= {f"torch_npu's {name}": str(value) for name, value in report.build if name != "version"}
    if report.stack:
        setup["baseline"] = report.stack.baseline.release if report.stack.baseline else "none"
        nodes = [node for run in report.runs for node in run.nodes]
        setup |= {name: " and ".join(sorted({str(getattr(n, name)) for n in nodes})) for name in Node.model_fields}
        setup["nodes"] = " and ".join(sorted({str(len(run.nodes)) for run in report.runs}))
        setup |= {"dialect": report.stack.dialect, "features": f"({', '.join(report.stack.features)})"}
    return setup
