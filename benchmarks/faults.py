"""Breaks the main job again and again, and checks that each resumed run ends as if undisturbed.

python benchmarks/faults.py --trials 112
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from fault_trials import fault_trials, passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=112)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--stage-seconds", type=float, default=4, help="of the stage that is hit")
    args = parser.parse_args()
    outcomes = []
    with tempfile.TemporaryDirectory() as folder, fault_trials(folder) as trials:
        for seed in range(args.first, args.first + args.trials):
            outcomes.append(trials.run(seed, args.stage_seconds))
            print(json.dumps(outcomes[-1]), file=sys.stderr, flush=True)
    struck = [outcome for outcome in outcomes if outcome["struck"]]
    summary = {
        "trials": len(outcomes),
        "failed_seeds": [outcome["seed"] for outcome in outcomes if not passed(outcome)],
        "struck": len(struck),
        "by_fault": Counter(outcome["fault"] for outcome in struck),
        "by_stage": Counter(outcome["stage"] for outcome in struck),
        "oldest_repeated_s": round(max(outcome["oldest_repeated_s"] for outcome in outcomes), 2),
    }
    print(json.dumps(summary, indent=2))
    return int(bool(summary["failed_seeds"]))


if __name__ == "__main__":
    sys.exit(main())
