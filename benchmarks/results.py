"""The file of results, from which every table and chart is made.

A series is the rounds of one contender on one workload. Measuring it again replaces it and nothing else,
so a run can be done in parts.
"""

from pathlib import Path
from statistics import median

import msgspec

from pipeline.errors import PipelineError

FORMAT = 1


class Series(msgspec.Struct):
    records: int
    setting: str
    """The date, the commit, the machine and the broker."""
    versions: dict[str, str] = {}
    rounds: list[dict[str, float]] = []
    failures: list[str] = []

    def values(self, figure: str) -> list[float]:
        """`per_cpu` and `per_wall` are records a second."""
        if figure.startswith("per_"):
            return [self.records / each[figure.removeprefix("per_")] for each in self.rounds]
        return [each[figure] for each in self.rounds if figure in each]

    def median(self, figure: str) -> float:
        return median(self.values(figure))


class Results(msgspec.Struct):
    format: int = FORMAT
    workloads: dict[str, dict[str, Series]] = {}

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            found = msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else cls()
        except (OSError, msgspec.DecodeError) as error:
            raise PipelineError(
                f"Cannot read {path}: {error}. Remove it, or name another with --results."
            ) from None
        if found.format != FORMAT:
            raise PipelineError(
                f"{path} is in format {found.format}, not {FORMAT}. Name another with --results."
            )
        return found

    def save(self, path: Path) -> None:
        scratch = path.with_name(f"{path.name}.partial")
        scratch.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")
        scratch.replace(path)

    def measured(self, workload: str, name: str) -> Series | None:
        """The series, if any round of it counted."""
        series = self.workloads.get(workload, {}).get(name)
        return series if series and series.rounds else None

    def beside(self, ours: Series | None, workload: str, name: str) -> Series | None:
        """The series, if it was measured as `ours` was. A machine's speed varies from day to day."""
        series = self.measured(workload, name)
        return series if series and ours and series.setting == ours.setting else None
