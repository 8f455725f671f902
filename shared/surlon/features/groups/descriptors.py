"""A scan's descriptors, with their changes and slopes."""

from surlon.features.group import FeatureGroup
from surlon.study.schema import Study


def descriptor_groups(study: Study) -> tuple[type[FeatureGroup], ...]:
    return ()
