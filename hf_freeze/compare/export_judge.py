"""`export --data`: the comparison of an export that is not finished yet, for its model card."""

from dataclasses import replace
from pathlib import Path

from ..export.export_request import Request
from ..findings import Finding
from ..text import cause
from .comparison import compare, read_data
from .results import Comparison, table_rows


class ExportJudge:
    """Make it before the export, so that data which cannot be read is told at once."""

    def __init__(self, request: Request) -> None:
        self.comparison = Comparison()
        self._request, self._data = request, read_data(request.data)

    def __call__(self, folder: Path, base: Path | None) -> list[list[str]]:
        """Compare the export's files with its base, and return the table without its column of models."""
        request = self._request
        try:
            found = compare([folder], self._data, str(base) if base else request.base, request.trust_remote_code)
        except Exception as error:  # the export itself is sound, and may have taken long
            message = f"The export was not compared with its base. {cause(error)}"
            self.comparison.findings.append(Finding("not-checked", "warning", message))
            return []
        name = str(request.out)
        self.comparison.results = [replace(result, model=name) for result in found.results]
        for finding in found.findings:
            severity = "warning" if finding.severity == "error" else finding.severity
            message = finding.message.replace(str(folder), name)
            self.comparison.findings.append(replace(finding, severity=severity, message=message))
        return [row[1:] for row in table_rows(found.results)] if found.results else []
