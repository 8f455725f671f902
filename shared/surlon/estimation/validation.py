"""Whether a model that was trained elsewhere can be tested under a study."""

from surlon.core.errors import UserError
from surlon.models.fitted import FittedModel
from surlon.study.schema import Study

_NO_INPUT = {"registration", "method", "found", "max_failed", "encoder", "harmonise", "scanner"}


def require_same_inputs(study: Study, model: FittedModel) -> None:
    """Refuse a study under which the sites would feed the model something other than what it was trained on."""

    # A model builds these inputs itself. Only a harmonised one needs the sites to find its scanners' effects on them.
    its_own = {"members", "patch_statistics"} | (set() if model.study.harmonises else {"summaries"})

    def inputs(of: Study) -> dict[str, object]:
        return {
            "[data] numeric": of.data.numeric,
            "[data] categorical": list(of.data.categorical.items()),
            "[data] image": len(of.data.images),
            "[data] time_unit": of.data.time_unit,
            "[scans]": of.scans.model_dump(exclude=_NO_INPUT),
            "[model]": of.model.model_dump(exclude=its_own),
            "[prediction] landmarks": of.prediction.landmarks,
            "[prediction] visit_window": of.prediction.visit_window,
        }

    if model.competing and not study.data.has_competing:
        raise UserError(
            "The model allows for a competing event, and the study has none, so it would be tested against another "
            "risk than the one it predicts. Set [data] competing_values."
        )
    method = model.study.scans.prepared_as
    if study.with_scans_found(method).scans.prepared_as != method:
        raise UserError(f'The model was trained on scans prepared in another way. Set [scans] method = "{method}".')
    if differing := [key for key, value in inputs(study).items() if value != inputs(model.study)[key]]:
        raise UserError(
            f"The study differs from the one that trained the model in {', '.join(differing)}. "
            "Copy those settings from the model's study, which model.json holds."
        )
