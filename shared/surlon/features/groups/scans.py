"""The features that suit a study's scans."""

from surlon.features.group import FeatureGroup
from surlon.features.groups.descriptors import descriptor_groups
from surlon.features.groups.morphometry import Morphometry
from surlon.features.groups.patches import PatchSummaries, RelativePatches
from surlon.study.schema import Study


class ScanFeatures(FeatureGroup):
    """It stands for other groups, by the way in which the scans are prepared."""

    reads_scans = True

    @classmethod
    def for_study(cls, study: Study) -> tuple[type[FeatureGroup], ...]:
        by_place: dict[str, type[FeatureGroup]] = {"morphometry": Morphometry, "pictures": RelativePatches}
        return (by_place.get(study.scans.prepared_as, PatchSummaries), *descriptor_groups(study))
