"""Which known faults a search has found with no hint, and how soon.

kernelproof fuzz --backend torch --for 10m --triage 0 --out FOLDER
python benchmarks/rediscovery.py FOLDER [--rules rules/torch.yaml]

The search is not given the rules. They serve afterwards, as the list of the faults that the machine is known to have.
"""

import argparse
import collections
from pathlib import Path

from kernelproof.plan.expectations import Expectations
from kernelproof.plan.setting import Setting
from kernelproof.results.journal import read_run
from kernelproof.results.outcome import AND, TRIAGED, UNCHECKED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rules", type=Path, default=Path(__file__).parent.parent / "rules/torch.yaml")
    args = parser.parse_args()
    run = read_run(args.folder)
    (suite,) = run.header.suites
    versions = [f"torch={run.header.versions['torch'].partition('+')[0]}"]
    setting = Setting(rule_files=[args.rules], stated_versions=versions)
    scene = setting.scene(setting.chips.detected(suite.settings["target"]), suite.name, suite.settings["backend"])

    firsts, counts, unknown = {}, collections.Counter(), collections.defaultdict(list)
    for number, result in enumerate(run.results):
        if result.outcome in TRIAGED:
            expectations = Expectations(setting.rulebook.treat(scene, [result.id]))
            treatment = expectations.treatments.get(result.id)
            for symptom in result.symptom.split(AND):
                if rule := treatment and treatment.knowing(symptom):
                    firsts.setdefault(rule, (number, result.id))
                    counts[rule] += 1
                elif not result.declaration:
                    unknown[symptom].append(result.id)

    faults = [rule for rule in setting.rules if rule.symptoms and rule.where.holds(scene)]
    for rule in faults:
        number, problem = firsts.get(rule, (None, ""))
        print(
            f"{counts[rule]:6,}  {rule.reason}"
            + (f"\n        first as number {number:,}: {problem}" if problem else "")
        )
    checked = sum(result.outcome not in UNCHECKED for result in run.results)
    print(f"{len(firsts)} of {len(faults)} rules have matched, in {checked:,} checked problems. No rule knows these:")
    for symptom, problems in sorted(unknown.items()):
        print(f"{len(problems):6,}  {symptom}\n        {min(problems, key=len)}")


if __name__ == "__main__":
    main()
