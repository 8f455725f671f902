"""How often the report's first line claims more than is true, beside a grade by the point estimate.

Run: python -m benchmarks.verdict [--studies 200]
"""

import argparse
from collections import Counter

from benchmarks.known_risk import evaluate_everyone, known_cohort, known_model, known_study
from surlon.reports.verdict import CHANCE, GOOD, MODERATE, verdict

STUDY = known_study(landmarks=[0], horizons=[24])
CLAIMS = {"patients well": GOOD, "moderately well": MODERATE, "tells higher-risk": CHANCE}
EFFECTS = (0, 0.78, 1.41)
"""Their true C is at chance, and just under the two grades: where a grade is most often wrong."""


def concordance(effect: float, patients: int, seed: int) -> tuple[float, str]:
    evaluation = evaluate_everyone(known_model(STUDY, effect or 1), known_cohort(patients, seed, effect))
    row = evaluation.find("harrell_c", 0)
    return (row and row.value) or CHANCE, verdict(STUDY, evaluation).headline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=200)
    studies = parser.parse_args().studies
    print("true C  patients  overclaims  by the point estimate  too few to judge  doubts true risks")
    for effect in EFFECTS:
        truth = concordance(effect, 200_000, studies)[0] if effect else CHANCE
        for patients in (40, 80, 300):
            counts: Counter[str] = Counter()
            for seed in range(studies):
                value, headline = concordance(effect, patients, seed)
                counts["over"] += any(words in headline and truth <= least for words, least in CLAIMS.items())
                counts["point"] += any(truth <= least < value for least in CLAIMS.values())
                counts["few"] += "too few" in headline
                counts["doubt"] += "risks are too" in headline and effect > 0
            over, point, few, doubt = (counts[name] / studies for name in ("over", "point", "few", "doubt"))
            print(f"{truth:6.3f}  {patients:8}  {over:10.1%}  {point:21.1%}  {few:16.1%}  {doubt:17.1%}", flush=True)


if __name__ == "__main__":
    main()
