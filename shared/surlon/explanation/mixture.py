"""One patient's attributions, attention and components under PROMISE-AD."""

import numpy as np
import pandas as pd

from surlon.core.devices import within_memory
from surlon.explanation.results import Explanation
from surlon.features.history import VIEWS
from surlon.models.insight import insight
from surlon.reports.content import Section, Table
from surlon.reports.mixture import SIZE_OF_CHANGE, attribution_section, components_section, network_sections


def mixture_findings(found: Explanation) -> tuple[tuple[Section, ...], dict[str, pd.DataFrame]]:
    """Sections of the page, and tables by file name."""
    case, study = found.case, found.case.study
    horizons = found.explained.dropna(subset="survival")["horizon"].to_numpy()
    own = within_memory(lambda: insight(case.model, case.history, case.at, horizons, case.device), case.device)
    (attributions,), (weights,), (risks,) = own.attributions, own.weights, own.risks
    visits = pd.DataFrame({"visit_time": case.history.visit_time, "change": own.change, "attention": own.attention})

    def attention() -> Section:
        rows = tuple(
            (case.when(row.visit_time).capitalize(), f"{row.change:.2f}", f"{row.attention:.0%}")
            for row in visits[::-1].itertuples()
        )
        return Section(
            title="Attention by recency and size of change",
            text=("Each visit's share of the attention-pooled view, which is one part of what the model reads.",),
            tables=(Table(header=("Visit", "Change since the first visit", "Attention"), rows=rows),),
            footnotes=(SIZE_OF_CHANGE,),
        )

    whose = "These are this patient's own." + " They leave competing events aside." * bool(case.model.competing)
    components = components_section(study, weights, risks, horizons.tolist(), whose)
    shares = attribution_section(study, attributions, "{:+z.2f}".format, "A share above 0 raises the patient's risk.")
    component, horizon = np.indices(risks.shape).reshape(2, -1)
    files = {
        "attributions.csv": pd.DataFrame({"input": study.data.inputs} | dict(zip(VIEWS, attributions, strict=False))),
        "attention.csv": visits,
        "components.csv": pd.DataFrame(
            {"component": component + 1, "weight": weights[component], "horizon": horizons[horizon]}
        ).assign(risk=risks.ravel()),
    }
    sections = (shares,) * bool(study.data.inputs) + tuple(network_sections(case.model, attention, components))
    return sections, {name: table.round(10) for name, table in files.items()}
