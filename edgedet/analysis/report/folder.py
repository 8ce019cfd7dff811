"""Writes the report's folder."""

from __future__ import annotations

from pathlib import Path

from edgedet.analysis.metrics import Metrics
from edgedet.analysis.report.page import CSV_NAME, JSON_NAME, render_page
from edgedet.analysis.report.ranking_files import suspect_records, write_csv, write_json
from edgedet.analysis.report.suspects import rank_suspects
from edgedet.errors import EdgedetError
from edgedet.files import PathLike, atomic_write, require_folder
from edgedet.output_kinds import REPORT_PAGE, SUSPECTS_CSV, SUSPECTS_JSON, Kind

PAGE_NAME = "index.html"


def report_outputs(folder: PathLike | None) -> list[tuple[Path, Kind]]:
    """Return the files of a report in `folder`, for `require_outputs`. None has none."""
    if folder is None:
        return []
    if folder == "" or (Path(folder).suffix.lower() == ".html" and not Path(folder).is_dir()):
        raise EdgedetError(
            f"A report is a folder, which gets an {PAGE_NAME}. Give a folder's name, "
            f"not {str(folder)!r}."
        )
    place = require_folder(folder)
    kinds = {PAGE_NAME: REPORT_PAGE, JSON_NAME: SUSPECTS_JSON, CSV_NAME: SUSPECTS_CSV}
    return [(place / name, kind) for name, kind in kinds.items()]


def write_report(metrics: Metrics, folder: PathLike, *, model: str, data: str) -> None:
    """Write the page and the ranking of suspects. None is replaced until all three are made.

    Args:
        model, data: The names for the page's heading.
    """
    page, json_file, csv_file = report_outputs(folder)
    suspects = rank_suspects(metrics.matches)
    html = render_page(metrics, suspects, model=model, data=data)
    with atomic_write(*page) as new_page:
        new_page.write_text(html, encoding="utf-8", errors="replace")
        with atomic_write(*json_file) as new_json:
            write_json(suspect_records(metrics.matches, suspects), new_json)
            with atomic_write(*csv_file) as new_csv:
                write_csv(suspect_records(metrics.matches, suspects), new_csv)
