"""Dataset and evaluation tables for the terminal, the log and the report."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from swin_det.data import Dataset
from swin_det.data.check import compute_split_statistics, count_instances_by_class
from swin_det.evaluation.coco_metrics import UNDEFINED, Evaluation
from swin_det.evaluation.error_analysis import OperatingPoint
from swin_det.utils.formatting import escape_control_characters

METRIC_TYPE_TITLES = {"bbox": "box", "segm": "mask"}
METRIC_TITLES = {
    "mAP": "AP",
    "mAP_50": "AP50",
    "mAP_75": "AP75",
    "mAP_s": "small",
    "mAP_m": "medium",
    "mAP_l": "large",
}

Cells = tuple[list[str], list[list[str]]]  # headings and rows


def build_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Return a table with a column of names, then right-aligned columns. Cells are plain text."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, heading in enumerate(headings):
        table.add_column(heading, justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    return table


def render_plain_text(table: Table) -> str:
    """Return a table as text without color codes."""
    buffer = io.StringIO()
    Console(file=buffer, width=160, color_system=None).print(table)
    return buffer.getvalue().rstrip()


def build_dataset_tables(dataset: Dataset) -> tuple[Table, Table]:
    """Return the tables of statistics and of instances by class, with a column per split."""
    statistics = [compute_split_statistics(split) for split in dataset.splits.values()]
    class_counts = [count_instances_by_class(split) for split in dataset.splits.values()]
    split_rows = [[key, *(f"{item[key]:,}" for item in statistics)] for key in statistics[0]]
    get_class_rows = [
        [key, *(f"{item[key]:,}" for item in class_counts)] for key in dataset.classes
    ]
    return (
        build_table(["", *dataset.splits], split_rows),
        build_table(["class", *dataset.splits], get_class_rows),
    )


def get_summary_cells(evaluation: Evaluation) -> Cells:
    """Return the headings, and one row each for boxes and masks."""
    rows = [
        [title, *(_format_metric(evaluation.stats[key].summary[name]) for name in METRIC_TITLES)]
        for key, title in METRIC_TYPE_TITLES.items()
        if key in evaluation.stats
    ]
    return ["", *METRIC_TITLES.values()], rows


def get_class_cells(evaluation: Evaluation) -> Cells:
    """Return the headings, and one row for each class that has instances."""
    columns = {
        f"{metric_type}_{name}": f"{title} {METRIC_TITLES[name]}"
        for metric_type, title in METRIC_TYPE_TITLES.items()
        for name in ("mAP", "mAP_50")
        if metric_type in evaluation.stats
    }
    rows = [
        [
            str(row["name"]),
            f"{row['instances']:,}",
            *(_format_metric(float(row[key])) for key in columns),
        ]
        for row in evaluation.get_class_rows()
    ]
    return ["class", "instances", *columns.values()], rows


def build_summary_table(evaluation: Evaluation) -> Table:
    """Return `get_summary_cells` as a table."""
    return build_table(*get_summary_cells(evaluation))


def build_class_table(evaluation: Evaluation) -> Table:
    """Return `get_class_cells` as a table."""
    return build_table(*get_class_cells(evaluation))


def format_operating_point(point: OperatingPoint) -> str:
    """Return the best-F1 score threshold with its metrics."""
    return (
        f"{point.score_threshold} gives the best F1, {point.f1:.3f} "
        f"(precision {point.precision:.3f}, recall {point.recall:.3f})"
    )


def _format_metric(value: float) -> str:
    return "-" if value == UNDEFINED else f"{value:.3f}"
