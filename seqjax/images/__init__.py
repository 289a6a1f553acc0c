"""Pictures: reading them, encoding them as regions, and drawing attention on them."""

from seqjax.images.drawing import draw_attention
from seqjax.images.encoder import ImageConfig, RegionEncoder
from seqjax.images.files import MAX_PIXELS, PICTURE, read_picture
from seqjax.images.resnet import ResNet

__all__ = [
    "MAX_PIXELS",
    "PICTURE",
    "ImageConfig",
    "RegionEncoder",
    "ResNet",
    "draw_attention",
    "read_picture",
]
