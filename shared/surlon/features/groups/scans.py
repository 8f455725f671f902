"""The features that suit a study's scans."""

from surlon.features.group import FeatureGroup
from surlon.features.groups.descriptors import descriptor_groups
from surlon.features.groups.morphometry import Morphometry
from surlon.features.groups.patches import PatchSummaries
from surlon.study.schema import Study


class ScanFeatures(FeatureGroup):
    """It stands for other groups, by the way in which the scans are prepared."""

    reads_scans = True

    @classmethod
    def for_study(cls, study: Study) -> tuple[type[FeatureGroup], ...]:
        by_place = Morphometry if study.scans.prepared_as == "morphometry" else PatchSummaries
        return (by_place, *descriptor_groups(study))
