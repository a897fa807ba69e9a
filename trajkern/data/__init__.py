"""Finds and decodes images, and stacks them into batches."""

from trajkern.data.batches import ImageBatch, ImageBatches
from trajkern.data.files import ImageFiles, find_images
from trajkern.data.images import UnreadableImageError, read_image
from trajkern.data.sets import ImageSet, open_cifar_c, open_images
from trajkern.data.whole_images import uncropped

__all__ = [
    "ImageBatch",
    "ImageBatches",
    "ImageFiles",
    "ImageSet",
    "UnreadableImageError",
    "find_images",
    "open_cifar_c",
    "open_images",
    "read_image",
    "uncropped",
]
