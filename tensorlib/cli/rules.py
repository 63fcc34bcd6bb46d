"""The command that lists the rules, and describes one."""

import textwrap
from argparse import Namespace

from tensorlib.cli.output import print_table, say
from tensorlib.health.rulebook import RULES, checked_rule_ids


def rules(options: Namespace) -> int:
    for rule in (RULES[name] for name in checked_rule_ids(options.rules)):
        say(f"{rule.id}: {rule.title}")
        thresholds = [f"--set {threshold.name}={threshold.default:g}" for threshold in rule.thresholds]
        measured, *rest = rule.description
        for paragraph in filter(None, [f"Signal {rule.signal}: {measured}", *rest, rule.advice, *thresholds]):
            for line in textwrap.wrap(paragraph, 96):
                say(f"    {line}")
    if not options.rules:
        rows = [
            {"rule": rule.id, "stage": rule.area, "kind": rule.kind, "finds": rule.title} for rule in RULES.values()
        ]
        print_table(rows, list(rows[0]))
    return 0
