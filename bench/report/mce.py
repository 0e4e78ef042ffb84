"""The corruption error of Hendrycks and Dietterich: the error over all severities, relative to a reference model."""

from dataclasses import replace

from bench.report.comparison_groups import ComparisonGroup, MethodResults
from bench.report.formatting import Shift, group_by
from bench.report.layouts import Shifts, TableLayout
from bench.report.measures import MEASURES
from bench.report.table import Entry, Row, compute_entry
from bench.schema.corruption_groups import BENCHMARK
from bench.utils.errors import BenchError

MCE = "mce"  # not in MEASURES, because it is not a function of a single cell
_ERROR = MEASURES["error"]
MCE_MEASURE = replace(_ERROR, title="Corruption error (CE, %; its mean is mCE)")
# AlexNet's error in percent on each corruption of the released ImageNet-C, averaged over the five severities.
_ALEXNET_VALUES = (
    *(88.6428, 89.4468, 92.2640, 81.9880, 82.6268, 78.5948, 79.8360, 86.6816),
    *(82.6572, 81.9324, 56.4592, 85.3204, 64.6056, 71.7840, 60.6500),
)
ALEXNET_ERRORS = dict(zip(BENCHMARK, _ALEXNET_VALUES, strict=True))


def compute_mce_rows(group: ComparisonGroup, layout: TableLayout, baseline_name: str | None) -> tuple[list[Row], str]:
    """Return the corruption errors of `group` in the columns of `layout`, and a sentence that names the reference.

    The reference is the row `baseline_name`, else AlexNet on the released ImageNet-C, else the first unadapted model.
    """
    baseline = None
    sentence = "Relative to AlexNet. An entry is n/a unless it covers benchmark corruptions at all severities 1–5."
    if baseline_name is not None or not group.cell.dataset.startswith("imagenet-c") or group.cell.generated:
        unadapted = (method for method in group.methods if method.cell.state == "none")
        baseline = group.find_method(baseline_name) if baseline_name else next(unadapted, None)
        if baseline is None:
            raise BenchError(f"--metric mce has no reference on {group.name}. Pass --baseline, or use --metric error.")
        sentence = f"Relative to {baseline.label}, not to AlexNet. An entry is n/a if the reference error is zero."

    def get_reference_error(shifts: list[Shift]) -> float | None:
        if baseline:
            return compute_entry(group, baseline, tuple(shifts), _ERROR).value
        return ALEXNET_ERRORS.get(shifts[0][0]) if [severity for _, severity in shifts] == [1, 2, 3, 4, 5] else None

    def compute_mce(method: MethodResults, shifts: Shifts) -> Entry:
        for operand in filter(None, (method, baseline)):
            if (entry := compute_entry(group, operand, shifts, _ERROR)).status != "ok":
                return entry
        by_name = group_by(shifts, lambda shift: shift[0])
        errors = {name: get_reference_error(by_name[name]) or 0 for name in by_name}
        measure = replace(_ERROR, compute=lambda result: 100 * _ERROR.compute(result) / errors[result.cell.corruption])
        return compute_entry(group, method, shifts, measure) if all(errors.values()) else Entry("n/a", "n/a", [])

    rows = [(row.marked_label, [compute_mce(row, column.shifts) for column in layout.columns]) for row in group.methods]
    return rows, sentence
