"""Finds objects in a photograph with DETR, and writes a PNG with their boxes drawn on it."""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageDraw, ImageOps
from torchvision.ops import batched_nms, box_convert
from torchvision.transforms.functional import to_tensor

import kiln

MODEL = "facebook/detr-resnet-50"
LONGEST_SIDE = 800


def detr_options() -> dict[str, Any]:
    """Renames the checkpoint's backbone for the ResNet of `transformers`, to do without timm."""
    names = {
        r"conv_encoder\.model\.conv1": "model.embedder.embedder.convolution",
        r"conv_encoder\.model\.bn1": "model.embedder.embedder.normalization",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
    }
    for n in range(4):
        names[rf"conv_encoder\.model\.layer{n + 1}"] = f"model.encoder.stages.{n}.layers"
        names |= {
            f"conv{n + 1}": f"layer.{n}.convolution",
            f"bn{n + 1}": f"layer.{n}.normalization",
        }
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    return {"key_mapping": names, "backbone_config": backbone}


class Detector(torch.nn.Module):
    """From pixels to boxes in one model, with the post-processing compiled too."""

    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.detr = transformers.DetrForObjectDetection.from_pretrained(MODEL, **detr_options())
        self.threshold = threshold

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        mean, spread = pixels.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        found = self.detr((pixels[None] - mean.view(3, 1, 1)) / spread.view(3, 1, 1))
        # The last class stands for no object.
        scores, labels = found.logits[0].softmax(1)[:, :-1].max(1)
        boxes = box_convert(found.pred_boxes[0], "cxcywh", "xyxy")
        kept = batched_nms(boxes, scores, labels, iou_threshold=0.7)
        kept = kept[scores[kept] > self.threshold]
        return boxes[kept], scores[kept], labels[kept]


def main(photograph: Path, output: Path, threshold: float) -> None:
    picture = ImageOps.exif_transpose(Image.open(photograph)).convert("RGB")
    pixels = to_tensor(ImageOps.contain(picture, (LONGEST_SIDE, LONGEST_SIDE)))
    detector = Detector(threshold).eval()
    boxes, scores, labels = kiln.compile(detector, pixels)(pixels)

    pen, size = ImageDraw.Draw(picture), max(picture.size) // 40 + 4
    for box, score, label in zip(boxes, scores, labels, strict=True):
        corners = (box.clamp(0, 1) * torch.tensor(picture.size * 2)).int().tolist()
        caption = f"{detector.detr.config.id2label[int(label)]} {score:.0%}"
        colour = f"hsv({int(label) * 67 % 360}, 80%, 100%)"
        pen.rectangle(corners, outline=colour, width=size // 6 + 1)
        at = corners[0] + size // 3, corners[1] + size // 4
        pen.text(at, caption, colour, font_size=size, stroke_width=2, stroke_fill="black")
        print(caption, corners)
    picture.save(output, "PNG")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="example: ./dev python examples/detect.py street.jpg"
    )
    parser.add_argument("photograph", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("boxes.png"))
    parser.add_argument("--threshold", type=float, default=0.8, help="the least score to draw")
    arguments = parser.parse_args()
    if not arguments.photograph.is_file():
        parser.error(f"{arguments.photograph} is not a file")
    main(**vars(arguments))
