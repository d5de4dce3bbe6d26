"""A burn-in as JUnit XML: a suite for each stage, a case for each run of a check."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from agent.reasons import BURNIN
from agent.text import printable
from agent.tools.burnin.results import NodeResult, StageResult
from checks import Finding

_TAGS = {"fail": "failure", "error": "error", "skip": "skipped"}


def render(burn_in: NodeResult) -> bytes:
    root = Element("testsuites", name=printable(f"burn-in of {burn_in.node}"))
    root.extend([_suite(burn_in, stage) for stage in burn_in.stages])
    for element in [root, *root]:
        for key, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(key, str(len(element.findall(f".//{tag}"))))
    indent(root)
    document: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return document


def _suite(burn_in: NodeResult, stage: StageResult) -> Element:
    node = printable(burn_in.node)
    suite = Element("testsuite", name=f"{node}.{stage.name}", hostname=node, time=str(stage.duration_seconds))
    for run in stage.runs:
        result = run.result
        name = f"{result.name} (round {run.round})" if burn_in.rounds > 1 else result.name
        _case(suite, name, result.status, result.findings, result.summary, result.duration_seconds)
    # Not as `skipped`, which CI systems show as green.
    if gaps := [finding for finding in stage.findings if finding.code == BURNIN.name]:
        _case(suite, "verdict", "error", gaps, "", 0.0)
    elif not stage.runs:
        _case(suite, stage.name, "skip", [], stage.summary, 0.0)
    suite.set("skipped", str(len(suite.findall(".//skipped"))))
    return suite


def _case(
    suite: Element, name: str, status: str, findings: Sequence[Finding], summary: str, seconds: float
) -> None:
    case = SubElement(suite, "testcase", classname=suite.attrib["name"], name=name, time=str(seconds))
    lines = [line for finding in findings for line in (str(finding), f"Next: {finding.action}")]
    text = "\n".join(map(printable, filter(None, [*lines, summary])))
    if status in _TAGS:
        problem = SubElement(case, _TAGS[status], message=text.partition("\n")[0])
        if findings:
            problem.set("type", findings[0].marker)
            problem.text = text
    else:
        SubElement(case, "system-out").text = text
