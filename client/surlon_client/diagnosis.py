"""`site test`: how far a call to the coordinator gets."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from surlon_client.fleet import Fleet, LinkProblem, Stage
from surlon_client.folder import SiteFolder


@dataclass(frozen=True)
class Finding:
    stage: Stage
    passed: bool
    detail: str


def diagnose(path: Path | str) -> list[Finding]:
    """Test the link to the coordinator, stage by stage. A running node is not disturbed.

    Args:
        path: The folder of a site that has joined.

    Returns:
        One finding for each stage, from the name look-up to the enrolment, up to the first that fails.

    Examples:
        >>> [finding.detail for finding in diagnose("site") if not finding.passed]  # doctest: +SKIP
        []
    """
    folder = SiteFolder.existing(path)
    with closing(Fleet(folder)) as fleet:
        try:
            fleet.probe()
            problem = None
        except LinkProblem as caught:
            problem = caught
    first_hop = fleet.proxy.url.netloc.decode() if fleet.proxy else fleet.address
    details = {
        Stage.DNS: f"{first_hop} resolves",
        Stage.CONNECTION: f"{first_hop} accepts connections",
        Stage.PROXY: f"it connects to {fleet.address}" if fleet.proxy else "none is set",
        Stage.TLS: "the certificate is valid and trusted",
        Stage.SUPERLINK: "it answers",
        Stage.CLOCK: f"{round(fleet.clock_ahead):+d} s from the coordinator's",
        Stage.ENROLMENT: "the coordinator accepts this site's key",
    }
    findings: list[Finding] = []
    for stage in Stage:
        if problem and problem.stage is stage:
            return [*findings, Finding(stage, False, str(problem))]
        findings.append(Finding(stage, True, details[stage]))
    return findings
