"""Errors, message formatting and safe file output. It imports nothing slow, so the command line starts quickly."""

from satclf.utils.errors import InputError, Notice, TrainingFailed, check_format, emit_notice, import_extra
from satclf.utils.file_io import PathLike, check_output, format_csv, require_path, write_atomically, write_text
from satclf.utils.formatting import create_progress_bar, format_count, format_list, normalise_name
