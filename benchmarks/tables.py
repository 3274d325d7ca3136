"""The rows and cells of the Markdown tables that the benchmarks print."""

import statistics


def print_row(*cells):
    print("| " + " | ".join(str(cell) for cell in cells) + " |", flush=True)


def print_header(labels, figures):
    """Start a table. The columns of `labels` are aligned left, and those of `figures` right."""
    print_row(*labels, *figures)
    alignments = ["---"] * len(labels) + ["--:"] * len(figures)
    print("|" + "|".join(alignments) + "|")


def median_and_range(numbers, form, unit=""):
    """Return a cell such as "2.2× (2.1 to 2.4)". `form` is each number's format, such as ".1f"."""
    median = statistics.median(numbers)
    return f"{median:{form}}{unit} ({min(numbers):{form}} to {max(numbers):{form}})"


def paired_ratios(numerators, denominators):
    """Divide each measurement by the one that was made in the same round."""
    return [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]


def comma_separated(numbers, form):
    return ", ".join(format(number, form) for number in numbers)
