"""A report as JUnit XML."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ..support.text import printable
from .schema import Case, Report
from .verdict import headline, is_a_pass


def as_junit(report: Report) -> str:
    root = Element("testsuites", name="npu-cts")
    suite = SubElement(root, "testsuite", name=f"npu-cts: {headline(report)}")
    # A reader of JUnit takes skips for a pass, so an incomplete run needs a failure of its own.
    verdict = SubElement(suite, "testcase", classname="npu-cts", name="verdict")
    if not is_a_pass(report):
        SubElement(verdict, "failure", message=headline(report)).text = "\n".join(report.verdict.reasons)
    for case in report.cases:
        _add(suite, case)
    suite.set("tests", str(len(suite)))
    suite.set("time", f"{sum(case.seconds for case in report.cases):.3f}")
    for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(count, str(len(suite.findall(f"testcase/{tag}"))))
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + printable(tostring(root, encoding="unicode")) + "\n"


def _add(suite: Element, case: Case) -> None:
    file, _, name = case.id.partition("::")
    module = file.removesuffix(".py").replace("/", ".")
    element = SubElement(suite, "testcase", classname=module, name=name, time=f"{case.seconds:.3f}")
    if case.failure:
        tag = "error" if case.failure.owner in ("broken runner", "suite") else "failure"
        ending = SubElement(element, tag, type=f"{case.outcome}: {case.failure.owner}", message=case.reason)
        ending.text = f"{case.failure.details}\n\nto rerun: {case.failure.rerun}"
    elif case.outcome != "passed":
        SubElement(element, "skipped", type=case.outcome, message=f"{case.outcome}: {case.reason}")
