"""Compares a benchmark's results with their targets."""


def report(at_most, at_least=None):
    """Prints a table of pairs of a result and its target, and returns whether any is missed."""
    print("\n| | Measured | Target | |\n|---|---|---|---|")
    rows = [(name, found, "most", limit, found > limit) for name, (found, limit) in at_most.items()]
    for name, (found, limit) in (at_least or {}).items():
        rows.append((name, found, "least", limit, found < limit))
    for name, found, side, limit, is_missed in rows:
        print(f"| {name} | {found:.3g} | at {side} {limit} | {'missed' if is_missed else 'met'} |")
    return any(row[-1] for row in rows)
