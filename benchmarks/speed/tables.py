"""Groups measurements by suite, and prints them as Markdown tables."""


def print_table(header, rows):
    print(f"| {' | '.join(header)} |")
    print("|---" * len(header) + "|")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def group_by_suite(items, get_rule=lambda item: item.rule):
    """Return a dict from each suite name to the `items` whose rule is in that suite."""
    groups = {}
    for item in items:
        suite = get_rule(item).id.partition(".")[0]
        groups.setdefault(suite, []).append(item)
    return groups
