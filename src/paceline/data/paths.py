"""What a worker checks about its data before it starts any process. Quick to import and to run."""

import os

from paceline.config.data import DataOptions
from paceline.errors import InputError


def require_path(path: str) -> None:
    if not os.path.exists(path):
        raise InputError(f"{path} doesn't exist. Give a .rec file, or a folder with a subfolder per class.")


def require_data(options: DataOptions) -> None:
    for path in filter(None, (options.data_train, options.data_val)):
        require_path(path)
