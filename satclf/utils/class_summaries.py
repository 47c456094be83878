"""What a report shows of a table or a confusion matrix that has too many classes to read."""

import numpy as np
import pandas as pd

MAX_CLASS_COUNT = 60  # Above it, reports show `SUMMARY_ROW_COUNT` rows in place of every class.
SUMMARY_ROW_COUNT = 20


def list_top_confusions(matrix: pd.DataFrame, max_count: int = SUMMARY_ROW_COUNT) -> pd.DataFrame:
    """Return the largest off-diagonal cells: their `row` and `column` labels, `value`, and `fraction` of the row.

    >>> list_top_confusions(pd.DataFrame([[3, 1], [0, 2]], ["a", "b"], ["a", "b"])).to_numpy().tolist()
    [['a', 'b', 1, 0.25]]
    """
    values = matrix.to_numpy()
    cells = np.argwhere((values > 0) & ~np.eye(len(values), dtype=bool))
    rows, columns = cells[np.argsort(-values[*cells.T], kind="stable")[:max_count]].T
    table = pd.DataFrame({"row": matrix.index[rows], "column": matrix.columns[columns], "value": values[rows, columns]})
    return table.assign(fraction=table["value"] / np.nansum(values, axis=1)[rows])
