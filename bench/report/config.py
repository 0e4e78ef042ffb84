"""The options of a report, which come from flags or from a preset's `[report]` table."""

import re
from dataclasses import dataclass, field

from bench.report.display import DisplayNames
from bench.report.layouts import LAYOUTS
from bench.report.mce import MCE
from bench.report.measures import MEASURES
from bench.utils.errors import BenchError, make_unknown_name_error

COLUMN_GROUP_AXES = ("dataset", "model", "stream", "protocol")
LATEX_ENVIRONMENTS = ("table", "table*", "tabular")
MIN_FIGURE_WIDTH, MAX_FIGURE_WIDTH = 2, 20


@dataclass(frozen=True, kw_only=True)
class ReportConfig:
    """The options that decide what the tables and figures show."""

    metric: str | None = None  # None selects each dataset's default metric
    layout: str = "auto"
    baseline: str | None = None  # the reference row for gains and for mCE
    paired_ties: bool = False  # also bold the entries whose paired interval against the best includes zero
    published: str | None = None  # the model's name in published.csv; "" derives it from the cell's model
    column_groups: list[str] = field(default_factory=list)  # the axes whose values share a table
    means: dict[str, list[str]] = field(default_factory=dict)  # the datasets of each mean of the layout `datasets`
    ablation: str | None = None  # the method whose parameters become columns
    names: dict[str, dict[str, str]] = field(default_factory=dict)  # see DisplayNames
    order: dict[str, list[str]] = field(default_factory=dict)
    caption: str | None = None  # replaces the title of a table
    label: str | None = None
    environment: str = "table"
    provenance: bool = True  # print the settings below tables and figures
    figure_titles: bool = True
    figure_width: float | None = None  # in inches; None selects a size for the screen
    colors: dict[str, str] = field(default_factory=dict)  # by method
    color_order: list[str] = field(default_factory=list)  # the methods in the order in which they get default colors

    def __post_init__(self) -> None:
        for kind, values, choices in (
            ("metric", [self.metric] if self.metric is not None else [], (*MEASURES, MCE)),
            ("layout", [self.layout], LAYOUTS),
            ("environment", [self.environment], LATEX_ENVIRONMENTS),
            ("column group", self.column_groups, COLUMN_GROUP_AXES),
        ):
            for value in values:
                if value not in choices:
                    raise make_unknown_name_error(kind, value, choices)
        if self.layout == "datasets" and set(self.column_groups) - {"dataset"}:
            axes = ",".join(self.column_groups)
            raise BenchError(f"--layout datasets cannot be combined with --column-groups {axes}. Use --layout mean.")
        for header, datasets in self.means.items():
            if not datasets:
                raise BenchError(f"[report.means] lists no dataset for '{header}'. List some, or remove the entry.")
        # A label cannot be escaped, because \ref must spell it in the same way.
        if self.label is not None and not re.fullmatch(r"[\w:./+-]+", self.label, re.ASCII):
            raise BenchError(f"--label accepts ASCII letters, digits and _:./+-, got {self.label!r}. Use tab:NAME.")
        if self.figure_width is not None and not MIN_FIGURE_WIDTH <= self.figure_width <= MAX_FIGURE_WIDTH:
            limits = f"{MIN_FIGURE_WIDTH} to {MAX_FIGURE_WIDTH}"
            raise BenchError(f"--figure-width must be from {limits} inches, got {self.figure_width:g}.")

    @property
    def display_names(self) -> DisplayNames:
        """The display names and the order of methods, corruptions and other axes."""
        return DisplayNames(self.names, self.order)
