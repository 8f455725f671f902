"""Simulated federations and synthetic cohorts."""

from typing import TYPE_CHECKING

from surlon.core.lazy import lazy_exports
from surlon.protocol.offline import keep_flower_offline

if TYPE_CHECKING:
    from surlon_sim.comparison.running import compare as compare
    from surlon_sim.comparison.variants import Variant as Variant
    from surlon_sim.demonstration import demo as demo
    from surlon_sim.estimator.federated_survival import FederatedSurvival as FederatedSurvival
    from surlon_sim.scale_out.engine import Ray as Ray
    from surlon_sim.simulation import simulate as simulate

keep_flower_offline()

_EXPORTS = {
    "FederatedSurvival": "surlon_sim.estimator.federated_survival",
    "Ray": "surlon_sim.scale_out.engine",
    "Variant": "surlon_sim.comparison.variants",
    "compare": "surlon_sim.comparison.running",
    "demo": "surlon_sim.demonstration",
    "simulate": "surlon_sim.simulation",
}
__all__ = list(_EXPORTS)
__getattr__ = lazy_exports(__name__, _EXPORTS)
