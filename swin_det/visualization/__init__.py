"""Drawing instances, and the tables, plots and HTML report of an evaluation."""

from swin_det.visualization.renderer import DEFAULT_DRAW_THRESHOLD, draw_instances

__all__ = ["DEFAULT_DRAW_THRESHOLD", "draw_instances"]
