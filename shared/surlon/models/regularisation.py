"""What holds a network's weights back."""

import numpy as np

from surlon.models.network import Network
from surlon.models.optimisers import ElasticNet, StepRule
from surlon.study.schema import Study

_PRIVATE_DECAY_WITHOUT_A_LINEAR_SCORE = 0.1


def network_rule(study: Study, network: Network, events: float) -> StepRule:
    """Adam on the loss for each event. The prior is shared among the `events`, so more of them outweigh it."""
    training, events = study.training, max(events, 1)
    ridge = training.network_penalizer * network.prior_precision(events) / events
    penalty = ElasticNet.of(_penalizer(study) * network.penalised(), study.l1_ratios("network")[0])
    return StepRule(rate=training.learning_rate, penalty=penalty, ridge=ridge if np.any(ridge) else None)


def _penalizer(study: Study) -> float:
    """Of the elastic net on every weight matrix. Without validation to stop it, a private network always decays."""
    training = study.training
    if study.model.linear_path:
        return training.network_penalizer * study.is_private
    unset = _PRIVATE_DECAY_WITHOUT_A_LINEAR_SCORE * study.is_private
    return unset if training.penalizer is None else training.penalizer
