import re
from pathlib import Path

from federation.toy import every_question
from surlon.protocol.codes import Code
from surlon_client.settings import Policy

DOCS = Path(__file__).parents[2] / "docs"


def first_column(page, heading):
    section = (DOCS / page).read_text(encoding="utf-8").partition(f"# {heading}\n")[2].partition("\n#")[0]
    cells = [line.split("|")[1] for line in section.splitlines() if line.startswith("|")]
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def test_the_threat_model_has_a_row_for_every_question():
    assert first_column("threat-model.md", "Everything that leaves a site") == set(every_question())


def test_the_hospital_s_page_explains_every_code_and_every_rule():
    assert first_column("hospital.md", "Codes") == set(Code) - {Code.OK}
    assert first_column("hospital.md", "site.toml") == set(Policy.model_fields)
