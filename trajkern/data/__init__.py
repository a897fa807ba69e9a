"""Finds and decodes images, and stacks them into batches."""

from trajkern.data.batches import ImageBatch, ImageBatches
from trajkern.data.files import ImageFiles, find_images
from trajkern.data.images import UnreadableImageError, read_image
from trajkern.data.scale import ImageScale
from trajkern.data.scale_choice import choose_scale
from trajkern.data.sets import ImageSet, open_cifar_c, open_images
from trajkern.data.whole_images import uncropped

__all__ = [
    "ImageBatch",
    "ImageBatches",
    "ImageFiles",
    "ImageScale",
    "ImageSet",
    "UnreadableImageError",
    "choose_scale",
    "find_images",
    "open_cifar_c",
    "open_images",
    "read_image",
    "uncropped",
]
