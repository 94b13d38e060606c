"""The sets of files that the GLUE and SuperGLUE leaderboards require."""

from collections.abc import Collection, Iterator

from t5jax.tasks import glue, super_glue

_FILES_BY_BENCHMARK = {"GLUE": glue.SUBMISSION_FILES, "SuperGLUE": super_glue.SUBMISSION_FILES}
ALL_FILENAMES = frozenset(name for files in _FILES_BY_BENCHMARK.values() for name in files)


def describe_missing_files(filenames: Collection[str]) -> Iterator[str]:
    """Yields a message for each benchmark of which `filenames` has some files but not all."""
    for benchmark, task_by_filename in _FILES_BY_BENCHMARK.items():
        missing = {name: task for name, task in task_by_filename.items() if name not in filenames}
        if 0 < len(missing) < len(task_by_filename):
            yield (
                f"{benchmark} takes a submission only with all {len(task_by_filename)} files, and "
                f"submission/ lacks {', '.join(missing)}. Run --task {','.join(missing.values())} "
                "with --split test and no --limit."
            )
