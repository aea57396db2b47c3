"""Atomic writes, versioned formats, tolerant readers, size limits, downloads and the cache."""

from .archives import read_npy, read_npz, read_unpacked
from .atomic import check_writable, path_for_unfinished, write_bytes, write_text
from .cache import cache_folder, cached_bytes, is_cached
from .csv_writing import write_csv
from .downloads import download
from .figures import check_figure_path, new_figure, write_figure
from .markdown import duration, markdown_table
from .phases import announced
from .reading import FileError, read_text
from .settings import read_settings
from .tables import read_matrices, read_table
from .versioned import Format
