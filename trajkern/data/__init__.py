"""From image files to batches."""

from trajkern.data.batches import ImageBatch, ImageBatches
from trajkern.data.files import ImageFiles, find_images
from trajkern.data.images import UnreadableImageError, read_image

__all__ = ["ImageBatch", "ImageBatches", "ImageFiles", "UnreadableImageError", "find_images", "read_image"]
