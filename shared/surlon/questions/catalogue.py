"""The closed list of a study's questions. A site answers nothing else."""

from surlon.features.design import feature_groups
from surlon.features.moments import DepartureCounts, FeatureSums, InputCounts, InputSquares, InputSums, SpanCounts
from surlon.features.question import Question
from surlon.questions.all_rows import OverAllRows
from surlon.questions.analysis_counts import AnalysisCounts, RowCounts
from surlon.questions.bounded import BoundedQuestion
from surlon.questions.characteristics import CharacteristicOverlaps, CharacteristicSums
from surlon.questions.clipped_moments import ClippedMoments
from surlon.questions.cox import CoxGradient, RiskSums
from surlon.questions.differences import ChangedPatients, LookalikeCounts
from surlon.questions.evaluation import (
    BrierSums,
    PredictionSums,
    RankedOutcomes,
    ScoreCounts,
    ScoreTables,
    SubgroupCounts,
)
from surlon.questions.follow_up import CountCohort, ExitTimes, FollowUpCounts, FollowUpReach, LifeTable, VisitLags
from surlon.questions.gradients import LinearGradient, LocalSteps, NetworkGradient
from surlon.questions.hazard_sums import HazardInformation, HazardScores, RiskSetMoments
from surlon.questions.horizon_tables import HorizonTables, ScoreSpread
from surlon.questions.local_training import LocalLinearUpdate, LocalNetworkUpdate
from surlon.questions.mixture_insight import MixtureInsight, VisitCounts
from surlon.questions.null_model import Information, QuadraticLoss, ScoreSums
from surlon.questions.out_of_fold import FoldLoss, StackingLoss
from surlon.questions.range_counts import RangeCounts
from surlon.questions.residuals import HazardResiduals
from surlon.questions.scanner_sums import ScannerSums
from surlon.questions.separable_loss import SeparableLoss
from surlon.questions.stratified import StratifiedLoss
from surlon.questions.summaries import RankCounts, SummaryCounts, SummarySums
from surlon.questions.within_sites import WithinSiteSums
from surlon.study.schema import Study

COMMON: tuple[type[Question], ...] = (
    *(CountCohort, FollowUpReach, ExitTimes, FollowUpCounts, ChangedPatients, LifeTable, VisitLags),
    *(InputCounts, SpanCounts, InputSums, DepartureCounts, LookalikeCounts, InputSquares, FeatureSums, ClippedMoments),
    *(RankCounts, SummaryCounts, SummarySums, CharacteristicOverlaps, CharacteristicSums),
    *(ScannerSums, ScoreSums, Information, QuadraticLoss),
    RangeCounts,
    *(RiskSums, CoxGradient, SeparableLoss, FoldLoss, StackingLoss, LinearGradient, NetworkGradient, HazardResiduals),
    *(StratifiedLoss, LocalLinearUpdate, LocalNetworkUpdate, LocalSteps),
    *(SubgroupCounts, RankedOutcomes),
    *(ScoreCounts, ScoreTables, PredictionSums, BrierSums, ScoreSpread, HorizonTables, VisitCounts, MixtureInsight),
    *(OverAllRows, AnalysisCounts, RowCounts, RiskSetMoments, HazardScores, HazardInformation, WithinSiteSums),
)
"""Feature groups bring their own."""


def questions_of(study: Study) -> dict[str, type[Question]]:
    """Those that the study can need, by name. Approval lists them."""
    known = (*COMMON, *(question for group in feature_groups(study) for question in group.questions))
    # Not left to `applies_to`, which any question may override.
    allowed = (question for question in known if issubclass(question, BoundedQuestion) or not study.is_private)
    return {question.__name__: question for question in allowed if question.applies_to(study)}
