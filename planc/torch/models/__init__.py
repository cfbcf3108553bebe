"""The two papers' architectures."""

from planc.torch.models.vgg16 import vgg16
from planc.torch.models.yolov7 import yolov7

__all__ = ["vgg16", "yolov7"]
