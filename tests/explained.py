"""Whether a result says what each of its columns means."""

from mindcraft_tl.show.table import shown_columns


def assert_explained(result, *others):
    """In its own tables and in the `others`, every column has a meaning and every dash a reason."""
    for frame in (result.to_frame(), result.table(), *others):
        columns = shown_columns(frame, result.columns)
        unexplained = [column.heading for column in columns if not column.meaning or column.dash == "no value"]
        assert not unexplained, f"{type(result).__name__}.columns does not explain {unexplained}"
