"""A job's bill in words."""

from __future__ import annotations

from curator_cluster import text
from curator_cluster.jobdir.bill import Bill


def hours(seconds: float) -> str:
    """Hours with three significant digits, and never an exponent."""
    value = seconds / 3600
    decimals = next((count for count, least in enumerate((100, 10, 1, 0.1, 0.01)) if value >= least), 5)
    return f"{value:,.{decimals}f}" if value else "0"


def in_words(bill: Bill) -> str:
    parts = [f"{hours(bill.node_seconds)} node-hours"]
    if bill.gpu_seconds:
        parts.append(f"{hours(bill.gpu_seconds)} GPU-hours")
    if bill.busy_share is not None:
        parts.append(f"workers {bill.busy_share:.0%} busy")
    if bill.gpu_share is not None:
        parts.append(f"GPUs {bill.gpu_share:.0%} busy")
    return ", ".join(parts)


def of_one_attempt(bill: Bill) -> str:
    longest = bill.in_brief().seconds
    span = "for up to" if any(node.seconds < 0.9 * longest for node in bill.nodes) else "for"
    return f"Bill: {text.count(len(bill.nodes), 'node')} {span} {text.duration(longest)}, {in_words(bill)}."
