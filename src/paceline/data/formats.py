"""Opening a data set by its path."""

import os

from paceline.data.folder import open_class_folders
from paceline.data.labelfile import open_labelled_folder
from paceline.data.parquet import parquet_shard
from paceline.data.paths import expand
from paceline.data.recordio import record_shard
from paceline.data.shards import Shards
from paceline.data.source import Source
from paceline.data.webdataset import tar_shard
from paceline.errors import InputError

# By the end of the name. Any other file is taken for RecordIO.
READERS = {".tar": tar_shard, ".tgz": tar_shard, ".tar.gz": tar_shard, ".parquet": parquet_shard}


def open_source(path: str, index_path: str = "", labels_path: str = "") -> Source:
    paths = expand(path)
    try:
        if not any(map(os.path.isdir, paths)):
            if labels_path:
                raise InputError(
                    f"a label file belongs to a folder, and {path} isn't one. Leave out {labels_path}."
                )
            return _open_files(path, paths, expand(index_path) if index_path else [""] * len(paths))
        if len(paths) > 1:
            raise InputError(f"{path} names a folder among other things. Give one folder, or only files.")
        if index_path:
            raise InputError(
                f"an index belongs to a .rec file, and {path} is a folder. Leave out {index_path}."
            )
        return open_labelled_folder(paths[0], labels_path) if labels_path else open_class_folders(paths[0])
    except OSError as error:
        raise InputError(f"can't read {error.filename or path}: {error.strerror}.") from None


def _open_files(text: str, paths: list[str], index_paths: list[str]) -> Source:
    if len(index_paths) != len(paths):
        raise InputError(
            f"{text} names {len(paths)} files, but {len(index_paths)} indexes were given. Give one each, or none."
        )
    shards = []
    for path, index_path in zip(paths, index_paths, strict=True):
        reader = next((read for end, read in READERS.items() if path.lower().endswith(end)), None)
        if reader and index_path:
            raise InputError(
                f"an index belongs to a .rec file, and {path} isn't one. Leave out {index_path}."
            )
        shards.append(reader(path) if reader else record_shard(path, index_path))
    return Shards(text, shards)
