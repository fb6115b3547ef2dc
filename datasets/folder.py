"""A tree of image files, with a folder for each class."""

import os
import warnings
from collections.abc import Iterable

import numpy as np

from warpfeed.datasets.files import Files
from warpfeed.datasets.image_scanner import DEFAULT_EXTENSIONS, ImageScanner
from warpfeed.datasets.labels import Classes
from warpfeed.datasets.source import NO_LABEL, StrPath
from warpfeed.datasets.texts import Texts


class ImageFolder(Files):
    """The images under `root/<class>/`, at any depth, with torchvision's order, classes and labels.

    Links are followed. A warning names the files that may be images but are not loaded.

    Args:
        labels: False takes every image under `root`, each with the target -1.
        classes: The names in the order of their labels, such as `train.classes`. Some may lack images here.
        extensions: Of the files to take, in any letter case. "" selects image files without an extension.
    """

    def __init__(
        self,
        root: StrPath,
        *,
        labels: bool = True,
        classes: Iterable[str] | None = None,
        extensions: Iterable[str] = DEFAULT_EXTENSIONS,
    ) -> None:
        if classes is not None and not labels:
            raise ValueError("classes has no meaning with labels=False.")
        self.root = os.path.abspath(os.path.expanduser(root))
        scanner = ImageScanner(self.root, extensions)
        given_classes = None if classes is None else Classes(classes)
        folders = self._find_class_directories(scanner, given_classes) if labels else []
        known = given_classes or Classes(folders)
        self.classes, self.class_to_idx = known.names, known.labels
        numbers = [self._label(folder, known) for folder in folders] or [NO_LABEL]

        tops = [os.path.join(self.root, folder) for folder in folders] or [self.root]
        groups = [scanner.paths(top) for top in tops]
        if not (all(groups) if classes is None else any(groups)):
            empty = tops[groups.index(b"")] if classes is None else self.root
            raise scanner.create_empty_error(empty)
        scanner.warn_about_omitted_files()
        super().__init__(Texts.join(groups), np.repeat(numbers, [group.count(0) for group in groups]))

    def __repr__(self) -> str:
        return f"<ImageFolder {self.root}: {len(self):,} images, {len(self.classes):,} classes>"

    def _label(self, folder: str, classes: Classes) -> int:
        if (label := classes.find(folder)) is None:
            raise ValueError(f"{self.root} has the folder {folder!r}, which is not among the given classes.")
        return label

    def _find_class_directories(self, scanner: ImageScanner, classes: Classes | None) -> list[str]:
        """List the class directories. A hidden one counts if it has images and `classes` allows it."""

        def is_class(name: str) -> bool:
            is_allowed = classes is None or classes.find(name) is not None
            return is_allowed and scanner.contains_files(os.path.join(self.root, name))

        folders, loose = scanner.entries(self.root, include_hidden_directory=is_class)
        if classes is None and (links := scanner.find_broken_directory_links(self.root)):
            raise FileNotFoundError(
                f"{links[0]} is a broken link to {os.readlink(links[0])}. If it is a class, the labels of "
                "later classes would shift. Restore its target, remove the link, or pass classes=."
            )
        if loose and not folders:
            raise FileNotFoundError(
                f"{self.root} holds images but no class folders. Put them in a folder for each class, "
                "or pass labels=False."
            )
        if loose:
            warnings.warn(
                f"{len(loose)} images in {self.root}, such as {loose[0]}, are in no class folder and are "
                "left out. Move them into one, or pass labels=False.",
                stacklevel=3,
            )
        return folders
