"""The `--since` and `--until` of lists and exports. The gateway reads them, by its own clock."""

from typing import Annotated

import typer

SinceOption = Annotated[
    str | None, typer.Option(metavar="WHEN", help="Only from then on: a time, a date, or a duration ago such as 24h.")
]
UntilOption = Annotated[str | None, typer.Option(metavar="WHEN", help="Only before then.")]
